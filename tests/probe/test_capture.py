"""A capture changes nothing, follows one text, and leaves the model as it was."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModel, StaticCache

import foveal
from foveal import probe
from foveal.errors import FovealError
from foveal.hf.hooks.capture import capture

from helpers.models import CACHES, FAMILIES, NO_GQA, assert_same, enabled, stepwise, tiny, tokens
from helpers.native import record_native_runs

STOPS = (530, 600, 601, 602)


def on_path(model, path, reload):
    if path == "sdpa":
        model.set_attn_implementation("sdpa")
    elif path == "index":
        return foveal.enable(model)
    elif path == "native":
        return reload(model, weights="rot8", threshold=0.01, cache_dtype=None)
    return model


@pytest.mark.filterwarnings("ignore:Foveal can serve no layer")
@pytest.mark.parametrize(
    ("family", "path"),
    [
        *((family, "eager") for family in ("llama", "gemma2", "gpt_oss")),
        *((family, "sdpa") for family in ("llama", "gemma3_text")),
        *((family, "index") for family in ("phi3", "gemma2", "gemma3_text", "gpt_oss")),
        *((family, "native") for family in ("llama", "qwen3", "granitemoe")),
    ],
)
def test_logits_are_identical(family, path, reload):
    model, ids = on_path(tiny(family), path, reload), tokens(STOPS[-1])
    before, implementation = stepwise(model, ids, STOPS), model.config._attn_implementation
    with probe.capture(model) as trace:
        assert torch.equal(stepwise(model, ids, STOPS), before)
    assert model.config._attn_implementation == implementation
    model(ids[:, :5])
    assert trace.tokens == STOPS[-1]
    assert probe.sink_mass(trace).isfinite().all()


def test_native_layers_stay_native(reload, monkeypatch):
    model, calls = reload(tiny()), record_native_runs(monkeypatch)
    with probe.capture(model):
        model(tokens(9))
    assert calls == [1, 1]


def test_native_layers_show_what_pytorchs_do(reload):
    plain, ids, seen = tiny("qwen3"), tokens(530, batch=2), []
    for model in (plain, reload(plain)):
        calls, outputs = [], []
        with capture(model, calls.append, lambda n, x, to=outputs: to.append((n, x.clone()))):
            model(ids)
        last = [call for call in calls if call.layer == 1]
        parts = [torch.cat([getattr(x, name) for x in last], 2) for name in ("query", "output")]
        seen.append([*parts, torch.cat([x for n, x in outputs if n == 1], 1)])
    assert [call.start for call in last] == [0, 256, 512]
    torch.testing.assert_close(*seen, atol=2e-4, rtol=1e-4)


def test_a_layer_that_widens_its_index_is_shown_once(reload):
    plain = tiny()
    plain.model.layers[1].self_attn.v_proj.weight *= 1e6
    model, calls = reload(plain, cache_dtype=None), []
    with capture(model, calls.append):
        model(tokens(9))
    assert [(x.layer, x.memory.cache_dtype) for x in calls] == [
        (0, torch.float16),
        (1, torch.float32),
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_is_unchanged(family):
    model, ids = tiny(family), tokens(40)
    before = model.generate(ids, max_new_tokens=4)
    with probe.capture(model, answer_from=40) as trace:
        assert torch.equal(model.generate(ids, max_new_tokens=4), before)
    assert probe.sources(trace).positions.shape == (4, 5)


@pytest.mark.filterwarnings("ignore:Foveal can serve no layer")
@pytest.mark.parametrize("kind", CACHES)
def test_chunks_give_the_figures_of_one_call(kind):
    family, options = CACHES[kind]
    plain, ids, figures = tiny(family, **options), tokens(90), []
    for model, stops in ((plain, [90]), (plain, [50, 51, 90]), (enabled(plain), [7, 89, 90])):
        if kind == "linear" and len(stops) > 1:  # transformers continues it a token at a time.
            stops = [88, 89, 90]
        with probe.capture(model, samples=20) as trace:
            stepwise(model, ids, stops)
        figures.append(
            [
                trace.positions,
                probe.attention_distance(trace),
                probe.outliers(trace).kurtosis,
                probe.routing_redundancy(trace).realisable,
            ]
        )
    for other in figures[1:]:
        torch.testing.assert_close(other, figures[0], atol=1e-3, rtol=1e-3, equal_nan=True)
    assert figures[0][1].isnan().any(1).tolist()[:2] == [kind == "linear", False]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_it_may_begin_on_a_filled_cache(family):
    model, ids, found = tiny(family), tokens(100), []
    for start in (0, 70):
        cache = model(ids[:, :start], use_cache=True).cache if start else None
        with probe.capture(model, answer_from=95) as trace:
            model(ids[:, start:], cache=cache, use_cache=True)
        found.append(probe.sources(trace).total)
    assert trace.positions.tolist() == list(range(70, 100))
    assert probe.outliers(trace).position.min() >= 70
    # A window's mean norm is then over fewer values.
    torch.testing.assert_close(*found, atol=1e-5 if family == "llama" else 0.02, rtol=0)


def test_the_sample_is_even_and_out_of_step_with_blocks(reload):
    model = reload(tiny(num_hidden_layers=1))
    with probe.capture(model, samples=128) as trace:
        model(tokens(4096))
    assert len(trace.positions) == 128
    assert trace.positions.diff().max() < 2 * 4096 / 128
    assert (trace.positions % 128 // 32).bincount().min() > 24


def test_nothing_is_quadratic(reload):
    sizes = []

    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    model = reload(tiny(num_hidden_layers=1), threshold=0.01)
    with Largest():
        with probe.capture(model, answer_from=3900) as trace:
            model(tokens(4096), logits_to_keep=1)
        probe.coded_mass(trace), probe.routing_redundancy(trace), probe.sources(trace)
    assert 4096 < max(sizes) <= 4096**2 / 6


def test_gradients_pass_through():
    model, ids, grads = tiny(), tokens(20), []
    twin = copy.deepcopy(model)
    with torch.enable_grad(), probe.capture(model) as trace:
        for each in (model, twin):
            each(ids, labels=ids).loss.backward()
            grads.append(each.model.embed_tokens.weight.grad)
        assert not probe.routing_redundancy(trace).signed.requires_grad
    assert torch.equal(*grads)


@pytest.mark.parametrize("path", ["eager", "sdpa", "index", "native"])
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m(tokens(9, batch=2)), "not a batch or beams of 2"),
        (lambda m: m.generate(tokens(9), num_beams=3, max_new_tokens=2), "beams of 3"),
        (lambda m: (m(tokens(9)), m(tokens(9))), "after 9 tokens layer 0 went on from token 0"),
        (lambda m: m(tokens(3), attention_mask=torch.tensor([[0, 1, 1]])), "without padding"),
        (lambda m: m(tokens(3), attention_mask=torch.ones(1, 1, 3, 3) > 0), "causal or a sliding"),
        (lambda m: m(tokens(3), cache=StaticCache(m.config, 9)), "StaticCache cannot be captured"),
        (lambda m: probe.capture(m).__enter__(), "in another `with` block"),
    ],
)
@pytest.mark.filterwarnings("ignore:Foveal is using exact")
def test_misuse_is_refused_and_leaves_the_model_sound(misuse, message, path, reload):
    model, ids = on_path(tiny(), path, reload), tokens(9, batch=2)
    before = model(ids).logits
    with pytest.raises(FovealError, match=message), probe.capture(model):
        misuse(model)
    assert_same(model(ids).logits, before)


def test_a_cropped_cache_is_noticed_even_if_it_grew_again():
    model = enabled(tiny())
    with probe.capture(model) as trace:
        cache = model(tokens(30), use_cache=True).cache
    model(tokens(3), cache=cache)
    assert probe.outliers(trace).largest.isfinite().all()
    assert probe.routing_redundancy(trace).signed.isfinite().all()
    cache.crop(-10)
    for _ in range(2):
        with pytest.raises(FovealError, match="lost tokens"):
            probe.sink_mass(trace)
        model(tokens(12), cache=cache)


def test_other_mistakes():
    model = tiny()
    with probe.capture(model) as trace, pytest.raises(FovealError, match="holds no attention"):
        probe.outliers(trace)
    with pytest.raises(TypeError, match="expected the trace"):
        probe.sink_mass(model)
    with pytest.raises(FovealError, match="samples must be"), probe.capture(model, samples=0):
        pass
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    encoder = AutoModel.from_config(AutoConfig.for_model("bert", **sizes)).eval()
    with pytest.raises(FovealError, match="causal language model"), probe.capture(encoder):
        encoder(tokens(5))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("falcon", NO_GQA, "makes 0 calls"),
        ("mamba", {}, "linear attention"),
        ("diffllama", {}, "makes 2 calls"),
        ("bloom", {}, "does not use transformers' attention interface"),
        ("gpt2", {**NO_GQA, "reorder_and_upcast_attn": True}, "cannot be shown under eager"),
    ],
)
def test_models_out_of_reach_are_refused_before_they_read(family, options, message):
    with pytest.raises(FovealError, match=message):
        probe.capture(tiny(family, **options)).__enter__()


def test_a_bias_in_the_mask_is_not_taken_for_padding():
    model, mask = tiny(), torch.full((3, 3), -torch.inf).triu(1) + 0.5
    with pytest.raises(FovealError, match="adds no bias"), probe.capture(model):
        model(tokens(3), attention_mask=mask[None, None])


def test_packed_texts_are_attended_exactly():
    model = tiny()
    with probe.capture(model) as trace:
        model(tokens(10), position_ids=torch.arange(10)[None] % 5, use_cache=False)
    assert (probe.exact_share(trace) == 1).all()
    assert probe.attention_distance(trace).max() < 4
