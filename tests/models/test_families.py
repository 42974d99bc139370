"""Each native family, against transformers."""

import copy
import json
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM

import foveal
from foveal.errors import FovealError
from foveal.hf.hooks.capture import capture
from foveal.hf.native.export import export
from foveal.hf.state import state_of
from foveal.models.base import Span
from foveal.models.native import NativeModel
from foveal.ops.audit import Audit

from helpers.families import VARIANTS, varied
from helpers.models import SMOL, assert_same, divergence, stepwise, tokens
from helpers.native import (
    DYNAMIC,
    LONG_ROPE,
    exact_cache,
    logits_in_chunks,
    native,
    record_native_runs,
)


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_equals_transformers(reload, variant):
    dense, ids = varied(variant), tokens(300)
    expected, text = dense(ids).logits[0], ids[0].tolist()
    config, weights = export(reload(dense, cache_dtype=None))
    model = NativeModel(
        json.loads(json.dumps(config)), weights, name="tiny", threshold=0.0, fingerprint=str
    )
    assert model.traits.weight_format == "float32"
    assert model.traits.is_mixture == any("experts" in name for name in dense.state_dict())

    at_once = logits_in_chunks(model, text, [300], exact_cache(model))
    torch.testing.assert_close(at_once, expected, atol=3e-4, rtol=0)
    # Chunks and single tokens, on either side of each window's end and of a block's.
    stops = [1, 2, 23, 24, 25, 127, 128, 129, 141, 255, 257, 299, 300]
    assert torch.equal(logits_in_chunks(model, text, stops, exact_cache(model)), at_once)

    cache = exact_cache(model)
    model.forward([Span(text[:150], cache)])
    cache.snapshot()
    for other in tokens(250, batch=2).tolist():
        model.forward([Span(other, cache)])
    cache.truncate(150)
    model.forward([Span([*text[150:153], 5, 6, 7], cache, 6, is_tentative=True)])
    cache.truncate(153)
    assert torch.equal(torch.from_numpy(model.forward([Span(text[153:], cache, 9)])), at_once[-9:])


@pytest.mark.parametrize("variant", VARIANTS)
def test_int8_is_near_transformers_and_equals_the_loaded_model(reload, variant):
    dense, ids = varied(variant), tokens(100)
    loaded = reload(dense, weights="rot8", cache_dtype=None)
    assert foveal.status(loaded).unfused_reason is None
    model = native(loaded)
    logits = logits_in_chunks(model, ids[0].tolist(), [100])
    assert 0 < divergence(logits, dense(ids).logits[0]) < 0.03
    # PyTorch caps the loaded model's logits, with its own tanh.
    tolerance = 1e-5 if getattr(dense.config, "final_logit_softcapping", None) else 0
    theirs = stepwise(loaded, ids, [60, 99, 100])[0]
    torch.testing.assert_close(logits, theirs, atol=tolerance, rtol=0)
    assert model.traits.weight_format == "rot8"


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_loaded_model_runs_a_padded_batch_natively(reload, monkeypatch, variant):
    dense, ids = varied(variant), tokens(160, batch=2)
    mask = (torch.arange(160) >= torch.tensor([[0], [50]])).long()
    model, runs = reload(dense), record_native_runs(monkeypatch)

    def in_steps(model):
        cache, logits = None, []
        for start, stop in pairwise([0, 60, 158, 159, 160]):
            out = model(ids[:, start:stop], mask[:, :stop], cache=cache, use_cache=True)
            cache = out.cache
            logits.append(out.logits)
        return torch.cat(logits, 1)[mask.bool()]

    torch.testing.assert_close(in_steps(model), in_steps(dense), atol=3e-4, rtol=0)
    assert runs == [dense.config.num_hidden_layers] * 4


@pytest.mark.parametrize("variant", ["tied", "biases and odd sizes", "scaled mixture"])
def test_float32_equals_the_loaded_model_to_the_bit(reload, variant):
    loaded, ids = reload(varied(variant), cache_dtype=None), tokens(100)
    logits = logits_in_chunks(native(loaded), ids[0].tolist(), [100])
    assert torch.equal(logits, stepwise(loaded, ids, [60, 99, 100])[0])


@pytest.mark.parametrize("length", [40, 41])
def test_a_span_that_reaches_the_long_length_takes_the_long_frequencies(length):
    dense, ids = varied(**LONG_ROPE), tokens(length)
    enabled = foveal.enable(copy.deepcopy(dense))
    enabled(tokens(50))  # Leaves the long set in the module.
    model = native(enabled)
    assert model.traits.long_rope_from == 41
    beside = Span(tokens(81 - length)[0].tolist(), model.new_cache())  # It takes the other set.
    logits = model.forward([beside, Span(ids[0].tolist(), exact_cache(model), length)])
    assert_same(torch.from_numpy(logits), dense(ids).logits[0])


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", DYNAMIC), ("mistral", {"sliding_window": 40})]
)
def test_a_model_that_changes_beyond_its_window_stays_within_it(family, changes):
    dense, ids = varied(family, max_position_embeddings=40, **changes), tokens(40)
    enabled = foveal.enable(copy.deepcopy(dense))
    if family == "llama":
        enabled(tokens(90))  # Leaves other frequencies in the module.
    model = native(enabled)
    cache = exact_cache(model)
    assert_same(logits_in_chunks(model, ids[0].tolist(), [30, 40], cache), dense(ids).logits[0])
    with pytest.raises(FovealError, match="41 tokens do not fit the model's window of 40"):
        model.forward([Span([5], cache, 1)])


@pytest.mark.pretrained
def test_a_real_model(tokenizer):
    text = "The quick brown fox jumps over the lazy dog, and then it runs back to the forest."
    ids, loaded = torch.tensor([tokenizer.encode(text)]), foveal.load(SMOL)
    logits = logits_in_chunks(native(loaded), ids[0].tolist(), [7, 8, ids.shape[1]])
    assert torch.equal(logits, loaded(ids).logits[0])
    dense = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    assert divergence(logits, dense(ids).logits[0]) < 0.02


RULES = {
    "soft cap": ("gemma2", {"query_pre_attn_scalar": 9}),
    "sinks": ("gpt_oss", {}),
    "gated heads of 256": ("qwen3_5_text", {"head_dim": 256, "num_key_value_heads": 1}),
    "shared heads of 512": ("gemma4_text", {"global_head_dim": 512, "num_key_value_heads": 1}),
}


@pytest.mark.parametrize(("variant", "changes"), RULES.values(), ids=RULES)
def test_the_index_keeps_its_promise_in_every_full_layer(reload, variant, changes):
    """The audit sees the modules, and the blocks must pick as many keys as they do."""
    dense, ids = varied(variant, **changes), tokens(900)
    for name, gains in dense.named_parameters():
        if "global_head_dim" in changes and name.endswith("q_norm.weight"):
            gains *= 4  # At this width, flatter attention would leave no key to the codes.
    model, audit, audited = reload(dense, threshold=0.01), Audit(0.01), set()

    def observe(call):
        if isinstance(call.memory, foveal.KVIndex):
            audited.add(call.layer)
            audit.observe(
                call.query, call.memory, call.scale, call.output, call.softcap, call.sinks
            )

    blocks, stats = model(ids).logits, state_of(model.model).stats
    exact, visible = stats.exact, stats.visible
    model.model.layers[0].register_forward_hook(lambda *_: None)
    with capture(model, observe):
        modules = model(ids).logits
    assert audited == {n for n, x in enumerate(dense.config.layer_types) if x == "full_attention"}
    assert (audit.heavy_keys > 0, audit.missed_keys) == (True, 0)
    assert audit.mean_error < 0.1
    assert (stats.exact, stats.visible) == (pytest.approx(2 * exact, rel=1e-3), 2 * visible)
    assert exact < visible
    assert divergence(blocks, modules) < 1e-6
    assert divergence(blocks, dense(ids).logits) < 0.01
