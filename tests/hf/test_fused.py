"""A loaded model's decoder on the C++ blocks, against transformers' modules."""

import copy
import pickle

import pytest
import torch
from torch import nn

import foveal
from foveal.hf.state import state_of

from helpers.families import FORGETFUL, VARIANTS, varied
from helpers.models import assert_same, divergence, stepwise, tokens
from helpers.native import record_native_runs


@pytest.fixture
def native_calls(monkeypatch):
    return record_native_runs(monkeypatch)


def by_modules(model):
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return model


# Between them, these use every entry of the kernels.
@pytest.mark.parametrize("variant", ["biases and odd sizes", "gemma2", *FORGETFUL])
def test_float32_equals_transformers(kernel, reload, native_calls, variant):
    dense, ids = varied(variant), tokens(300, batch=2)
    model, expected = reload(dense), dense(ids).logits
    assert foveal.status(model).unfused_reason is None
    assert_same(model(ids, use_cache=False).logits, expected)
    assert_same(stepwise(model, ids, [1, 130, 297, 299, 300]), expected)
    assert native_calls == [len(dense.model.layers)] * 7  # Two chunks, then five calls.


@pytest.mark.parametrize("variant", VARIANTS)
def test_rot8_equals_its_own_modules_and_stays_near_float32(reload, native_calls, variant):
    dense, ids = varied(variant), tokens(100)
    model = reload(dense, weights="rot8")
    fused = model(ids).logits
    modules = by_modules(model)(ids).logits
    assert native_calls == [len(dense.model.layers)]
    error = divergence(fused, dense(ids).logits)
    assert 0 < error < 0.04  # Kernels without a dot product come nearest.
    assert divergence(fused, modules) < error / 4  # Rounding flips a level here and there.


def test_chunks_do_not_change_int8_through_the_codes(reload):
    model, ids = reload(varied("granitemoe"), weights="rot8", threshold=0.01), tokens(1100)
    assert divergence(stepwise(model, ids, [700, 1099, 1100]), model(ids).logits) < 1e-4
    assert foveal.status(model).exact_fraction < 0.9


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"do_sample": True}, {"prompt_lookup_num_tokens": 3}], ids=str
)
@pytest.mark.parametrize("variant", ["llama", "gemma4_text", "qwen3_5_text"])
def test_generate(reload, native_calls, variant, options):
    dense, ids = varied(variant), tokens(150, batch=2).repeat(1, 2)
    mask = (torch.arange(300) >= torch.tensor([[0], [170]])).long()
    rows = 1 if "prompt_lookup_num_tokens" in options else 2
    runs = []
    for model in (reload(dense), dense):
        torch.manual_seed(1)
        runs.append(
            model.generate(ids[:rows], attention_mask=mask[:rows], max_new_tokens=9, **options)
        )
    assert torch.equal(*runs)
    # To take a draft back, transformers has windows and states record their past, in its modules.
    assert bool(native_calls) == (rows == 2 or variant == "llama")


@pytest.mark.parametrize("variant", FORGETFUL)
def test_a_cache_that_forgets_passes_between_paths_copies_and_files(
    reload, native_calls, tmp_path, variant
):
    dense, ids = varied(variant), tokens(200)
    model, expected = reload(dense), dense(ids).logits
    cache = foveal.Cache(model)

    def add(cache, start, stop, **options):
        assert_same(
            model(ids[:, start:stop], cache=cache, **options).logits, expected[:, start:stop]
        )

    add(cache, 0, 10)
    assert all(x.dtype == torch.float32 for x in cache.layers if getattr(x, "is_sliding", False))
    add(cache, 10, 150, output_hidden_states=True)
    add(cache, 150, 160)
    copied = copy.deepcopy(cache)
    add(cache, 160, 170)
    cache.save(tmp_path / "cache")
    add(copied, 160, 200)
    add(foveal.Cache.load(tmp_path / "cache", model), 170, 200)
    add(cache, 170, 180)
    cache.reset()
    add(cache, 0, 30)
    assert len(native_calls) == 7


@pytest.mark.parametrize("batch", [128, 260])
def test_padding_stays_out_of_a_state_however_a_batch_is_cut(reload, native_calls, batch):
    """The first call's last token is padding, and would be left over from chunks of 4 or of 1."""
    dense, ids = varied("lfm2"), tokens(7, batch)
    mask, model = (torch.arange(7) >= 5).long().expand(batch, -1), reload(dense)
    cache = model(ids[:, :5], mask[:, :5]).cache
    logits = model(ids[:, 5:], mask, cache=cache).logits
    assert native_calls
    assert_same(logits, dense(ids, mask).logits[:, 5:])


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("hooked", [False, True])
def test_layers_that_share_keys_run_only_for_the_kept_logits(reload, hooked, padding):
    dense, ids = varied("gemma4_text"), tokens(600)
    mask, model = (torch.arange(600) >= padding).long()[None], reload(dense)
    logits = (by_modules(model) if hooked else model)(ids, mask, logits_to_keep=100).logits
    assert_same(logits, dense(ids, mask).logits[:, -100:])
    if not padding:  # The blocks also leave out the other queries of the last layer with keys.
        kept, every = (6 * sum(range(first, 601)) for first in (501, 1))
        assert state_of(model.model).stats.visible == kept + (every if hooked else kept)


def test_both_paths_share_one_cache_and_one_set_of_weights(reload, native_calls):
    dense, ids = varied(), tokens(60)
    model = reload(dense)
    model(ids)
    for each in (model, dense):
        each.model.layers[1].mlp.up_proj.weight.mul_(2)
        each.model.layers[0].self_attn.o_proj.weight = nn.Parameter(torch.eye(96), False)
    expected = dense(ids, output_hidden_states=True)
    cache = model(ids[:, :20]).cache
    middle = model(ids[:, 20:40], cache=cache, output_hidden_states=True)
    assert_same(middle.hidden_states, [state[:, 20:40] for state in expected.hidden_states])
    assert_same(model(ids[:, 40:], cache=cache).logits, expected.logits[:, 40:])
    assert native_calls == [2, 2, 2]


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def tamper(kind, model):
    layer = model.model.layers[1]
    if kind == "hook":
        layer.mlp.down_proj.register_forward_hook(lambda module, x, y: 2 * y)
    elif kind == "pre-hook":
        layer.register_forward_pre_hook(lambda module, args: (2 * args[0],))
    elif kind == "wrapper":
        layer.self_attn.v_proj = Doubled(layer.self_attn.v_proj)
    elif kind == "forward":
        layer.mlp.forward = torch.zeros_like
    elif kind == "activation":
        layer.mlp.act_fn = nn.GELU()
    elif kind.startswith("pruned"):
        for name, kept in {"gate": slice(8), "up": slice(8), "down": (..., slice(8))}.items():
            linear = getattr(layer.mlp, f"{name}_proj")
            view = linear.weight[kept]  # It starts at the same address.
            linear.weight = nn.Parameter(view.clone() if kind == "pruned" else view, False)
    elif kind == "transposed":
        layer.self_attn.o_proj.weight.data = layer.self_attn.o_proj.weight.data.T
    elif kind == "class":
        layer.mlp.__class__ = type("Off", (type(layer.mlp),), {"forward": lambda _, x: 0 * x})
    elif kind == "scale":
        layer.self_attn.scaling *= 2
    elif kind == "final norm":
        model.model.norm = nn.Identity()
    elif kind == "rotary hook":
        model.model.rotary_emb.register_forward_hook(lambda module, x, y: y[::-1])
    elif kind == "fewer layers":
        del model.model.layers[1]
    elif kind == "disabled":
        foveal.disable(model)


@pytest.mark.parametrize(
    "kind",
    [
        *("hook", "pre-hook", "wrapper", "forward", "activation", "pruned", "scale"),
        *("final norm", "rotary hook", "fewer layers", "disabled"),
        *("pruned to views", "transposed", "class"),
    ],
)
def test_changes_to_the_modules_are_obeyed(reload, native_calls, kind):
    dense, ids = varied(), tokens(30)
    model = reload(dense)
    model(ids)
    tamper(kind, model)
    tamper(kind, dense)
    assert_same(model(ids).logits, dense(ids).logits)
    is_followed = kind == "pruned"  # The blocks take an MLP's width from its weights.
    assert native_calls == [2] * (1 + is_followed)
    assert (foveal.status(model).unfused_reason is None) == is_followed


@pytest.mark.filterwarnings("ignore:Foveal is using exact")
@pytest.mark.parametrize(("weights", "tolerance"), [("float32", 1e-4), ("rot8", 0.1)])
def test_gradients_reach_the_inputs(reload, weights, tolerance):
    dense, x = varied(), torch.randn(1, 20, 96, requires_grad=True)
    model = reload(dense, weights=weights)
    with torch.enable_grad():
        ours, theirs = (
            torch.autograd.grad(m(inputs_embeds=x).logits.square().sum(), x)[0]
            for m in (model, dense)
        )
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_overflow_in_a_middle_layer_widens_only_its_index(reload):
    dense, ids = varied(num_hidden_layers=3), tokens(40)
    dense.model.layers[1].self_attn.v_proj.weight.mul_(1e6)
    dense.model.layers[1].self_attn.o_proj.weight.div_(1e6)
    out = reload(dense, cache_dtype=None)(ids)
    types = [layer.index.cache_dtype for layer in out.cache.layers]
    assert types == [torch.float16, torch.float32, torch.float16]
    assert divergence(out.logits, dense(ids).logits) < 1e-4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("weights", ["rot8", "float32"])
def test_a_copy_runs_on_its_own_weights(reload, native_calls, clone, weights):
    model, ids = reload(varied("granitemoe"), weights=weights), tokens(30)
    expected, other = model(ids).logits, clone(model)
    for tensor in (*model.buffers(), *model.parameters()):
        tensor.zero_()
    assert torch.equal(other(ids).logits, expected)
    assert native_calls == [2, 2]


def test_the_decoder_takes_its_parents_arguments(reload, native_calls):
    dense, ids = varied("granite"), tokens(30, batch=2)
    ours, theirs = reload(dense).model, dense.model
    embedded = []
    ours.embed_tokens.register_forward_hook(lambda *_: embedded.append(1))
    far = torch.arange(30) * 3 + torch.tensor([[0], [8000]])
    for call in (
        {"input_ids": ids, "position_ids": far},
        {"inputs_embeds": torch.randn(2, 30, 96), "use_cache": False},
        {"input_ids": ids, "return_dict": False},
    ):
        output = ours(**call)
        assert type(output) is type(theirs(**call))
        assert_same(output[0], theirs(**call)[0])
    assert native_calls == [2, 2, 2]

    packed = {"input_ids": ids, "position_ids": torch.arange(30)[None] % 12, "use_cache": False}
    with pytest.warns(UserWarning, match="exact attention"):
        assert_same(ours(**packed)[0], theirs(**packed)[0])
    assert native_calls == [2, 2, 2]
    assert len(embedded) == 3


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_disabled_model_is_plain_pytorch(reload):
    dense, x = varied(), torch.randn(1, 5, 96)
    model = foveal.disable(reload(dense))
    model.set_attn_implementation("eager")
    ours, theirs = (
        torch.func.jvp(lambda x, m=m: m(inputs_embeds=x).logits, (x,), (x,)) for m in (model, dense)
    )
    assert_same(ours, theirs)
