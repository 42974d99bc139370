"""Models whose matrices come in a mix of formats, against transformers with the same values."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import foveal
from foveal.errors import FovealError
from foveal.hf.identity import identify
from foveal.hf.native.bridge import use_native_blocks
from foveal.hf.native.export import export
from foveal.hf.packed.install import install_weights
from foveal.hf.packed.modules import PackedLinear
from foveal.host.weights import ROUNDED_FORMATS, Weight
from foveal.memory import offload_experts
from foveal.ops.packed import dequantize, quantize

from helpers.blocks import GGUF_FORMATS, random_weight
from helpers.families import varied
from helpers.models import divergence, tiny, tokens
from helpers.native import logits_in_chunks, native, record_native_runs

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
MIXTURE = {"num_local_experts": 3, "num_experts_per_tok": 2}


def weight_in(format, shape, seed):
    """A random weight, and its values as a tensor."""
    if format in ROUNDED_FORMATS:
        matrix = quantize(0.05 * torch.randn(shape), format)
        return Weight(format, shape, matrix.data.numpy()), dequantize(matrix)
    weight, values = random_weight(format, shape, 0.05, seed)
    return weight, torch.from_numpy(values).float()


def mixed(family, formats, **changes):
    """A float32 model, and all its weights by name, with matrices in each of `formats` in turn.

    The same matrix of each of a layer's experts has one format.
    """
    dense = foveal.enable(varied(family, **WIDE, **changes))
    _, views = export(dense)
    turns, chosen, weights = itertools.cycle(formats), {}, {}
    for seed, view in enumerate(dict.fromkeys(views.values())):
        names = [name for name, other in views.items() if other is view]
        weight = Weight("float32", view.shape, view.data.copy())
        if len(view.shape) == 2 and "router" not in names[0]:
            parts = names[0].split(".")
            key = (parts[2], parts[-2]) if "experts" in parts else names[0]
            chosen[key] = chosen.get(key) or next(turns)
            weight, view.data[:] = weight_in(chosen[key], view.shape, seed)
        weights |= dict.fromkeys(names, weight)
    foveal.disable(dense)
    return dense, weights


def installed(dense, weights, label="mix"):
    with torch.device("meta"):
        model = type(dense)(copy.deepcopy(dense.config)).eval()
    model.model.rotary_emb = copy.deepcopy(dense.model.rotary_emb)
    install_weights(model, weights, label)
    use_native_blocks(model)
    return foveal.enable(model)


# Neighbours in the list share an input, and so mix all three forms of it.
MIXES = {
    "every format": ("qwen2", [*ROUNDED_FORMATS, *GGUF_FORMATS], {"num_hidden_layers": 3}),
    "tied": ("llama", ["q6_k", "int8", "float16", "q4_k"], {"tie_word_embeddings": True}),
    "experts": ("granitemoe", ["q4_k", "rot8", "iq4_xs", "float32", "q5_0"], MIXTURE),
}


@pytest.mark.parametrize("mix", MIXES)
def test_a_mix_of_formats_is_near_transformers_on_every_path(monkeypatch, mix):
    family, formats, changes = MIXES[mix]
    dense, weights = mixed(family, formats, **changes)
    model, ids = installed(dense, weights), tokens(40)
    assert {weight.format for weight in weights.values()} >= set(formats)
    expected, runs = dense(ids).logits[0], record_native_runs(monkeypatch)
    logits = model(ids).logits[0]
    assert runs
    assert 0 < divergence(logits, expected) < 2e-3

    engine = native(model)
    assert torch.equal(logits_in_chunks(engine, ids[0].tolist(), [1, 3, 39, 40]), logits)
    assert engine.traits.weight_format == foveal.status(model).weights == "mix"
    assert identify(model, 0.0, None)["weight_format"] == "mix"
    exported = export(model)[1]
    for name, weight in weights.items():
        assert exported[name].format == weight.format
        assert exported[name].data.tobytes() == weight.data.tobytes()
        assert np.shares_memory(exported[name].data, weight.data) != (".experts." in name)
    assert (exported["lm_head.weight"] is exported["model.embed_tokens.weight"]) == (mix == "tied")

    state = model.state_dict()
    assert all(torch.equal(state[name], x) for name, x in dense.state_dict().items())
    runs.clear()
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
    assert divergence(model(ids).logits[0], expected) < 2e-3  # Module by module.
    assert not runs


@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16"])
def test_float_formats_round_nothing(format):
    dense, weights = mixed("granitemoe", [format], **MIXTURE)
    model, ids = foveal.disable(installed(dense, weights)), tokens(20)
    torch.testing.assert_close(model(ids).logits, dense(ids).logits, atol=2e-5, rtol=0)
    assert (
        weights["lm_head.weight"].data.nbytes
        == dense.lm_head.weight.numel() * getattr(torch, format).itemsize
    )


def test_offloaded_experts_give_the_same_bits_in_layers_of_different_sizes():
    dense, weights = mixed("granitemoe", ["q4_k", "q6_k", "float16", "int8", "q2_k"], **MIXTURE)
    model, ids = installed(dense, weights), tokens(20)
    expected, identity = model(ids).logits, identify(model, 0.0, None)
    traffic = offload_experts(model, "40%")
    assert torch.equal(model(ids).logits, expected)
    assert traffic.misses > 0
    assert identify(model, 0.0, None) == identity


def test_other_modules_get_floats_and_conv1d_is_transposed():
    model, x = tiny("gpt2"), torch.randn(3, 96)
    mlp = model.transformer.h[0].mlp
    model.transformer.wpe = nn.Embedding(5, 96, max_norm=1)
    (widening, values), (table, rows) = (
        weight_in("q4_0", shape, 0) for shape in (mlp.c_fc.weight.T.shape, (5, 96))
    )
    expected = x @ values.T + mlp.c_fc.bias
    given = {"transformer.h.0.mlp.c_fc.weight": widening, "transformer.wpe.weight": table}
    install_weights(model, given, "mix")
    assert type(mlp.c_fc) is PackedLinear
    torch.testing.assert_close(mlp.c_fc(x), expected, atol=0.02, rtol=0)
    assert torch.equal(mlp.c_fc.weight, values.T)
    assert type(model.transformer.wpe) is nn.Embedding
    assert torch.equal(model.transformer.wpe.weight, rows)


EXPERTS = "model.layers.0.block_sparse_moe.experts"


@pytest.mark.parametrize(
    ("name", "format", "outputs", "message"),
    [
        ("model.layers.9.self_attn.q_proj.weight", "q4_0", 256, "has no model.layers.9"),
        ("model.layers.0.self_attn.q_proj.weight", "q4_0", 8, r"is \[8, 256\], but the config"),
        (f"{EXPERTS}.1.up_proj.weight", "q4_0", 8, r"1.up_proj.weight is \[8, 256\]"),
        (f"{EXPERTS}.1.up_proj.weight", "q8_0", 256, "0.up_proj is q4_0, but .*1.up_proj is q8_0"),
        (f"{EXPERTS}.3.up_proj.weight", "q4_0", 256, "3 experts, and 3.up_proj is one too many"),
        (f"{EXPERTS}.2.up_proj.weight", None, 0, "2.up_proj is missing"),
    ],
)
def test_weights_that_do_not_fit_are_named(name, format, outputs, message):
    dense, weights = mixed("granitemoe", ["q4_0"], **MIXTURE, num_hidden_layers=1)
    if format:
        weights[name], _ = weight_in(format, (outputs, 256), 0)
    else:
        del weights[name]
    with pytest.raises(FovealError, match=message):
        installed(dense, weights)
