"""`NativeModel.forward`: spans, chunks, threads, observers, overflow and bad input."""

import copy
import gc
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import foveal
from foveal.errors import FovealError
from foveal.hf.native.export import export
from foveal.host.budget import BudgetError
from foveal.host.weights import Weight
from foveal.models.base import Span
from foveal.models.native import NativeModel

from helpers.families import varied
from helpers.models import VOCAB, divergence, tokens
from helpers.native import logits_in_chunks, native, record_native_runs


def text(length):
    return tokens(length)[0].tolist()


@pytest.fixture
def model():
    return native(foveal.enable(varied()))


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("qwen3", "float32"),
        ("llama", "int8"),
        *((family, "rot8") for family in ("granitemoe", "gemma2", "gemma4_text", "qwen3_5_text")),
    ],
)
def test_no_bit_depends_on_chunks_threads_or_neighbours(
    kernel, reload, set_threads, family, weights
):
    model = native(reload(varied(family), weights=weights, cache_dtype=None), threshold=0.01)
    ids = text(700)
    set_threads(1)
    expected = logits_in_chunks(model, ids, [700])
    assert model.stats.exact < model.stats.visible  # The codes were used.

    set_threads(3)
    assert torch.equal(logits_in_chunks(model, ids, [1, 2, 129, 511, 514, 699, 700]), expected)
    own, before, after = (model.new_cache() for _ in range(3))
    for start, stop, wanted in [(0, 200, 0), (200, 600, 1), (600, 690, 17), (690, 691, 1)]:
        spans = [Span(text(33), before, 2), Span(ids[start:stop], own, wanted), Span([7], after, 1)]
        logits = torch.from_numpy(model.forward(spans))
        assert torch.equal(logits[2:-1], expected[stop - wanted : stop])
    assert [len(before), len(own), len(after)] == [132, 691, 4]


def test_a_step_is_one_run_and_gives_only_the_wanted_logits(model, monkeypatch):
    runs, cache = record_native_runs(monkeypatch), model.new_cache()
    assert model.forward([Span(text(9), cache)]).shape == (0, VOCAB)
    assert model.forward([Span(text(9), cache, 3)]).shape == (3, VOCAB)
    assert model.forward([]).shape == (0, VOCAB)
    assert runs == [2, 2]


@pytest.mark.parametrize("memory", [None, 900_000])
def test_an_overflow_widens_one_index_of_one_span(memory, tmp_path):
    dense, loud = varied(num_hidden_layers=3), 1  # `text` never holds this token.
    dense.model.embed_tokens.weight[:, 0] = 0
    dense.model.embed_tokens.weight[loud, 0] = 50
    for matrix in (dense.model.layers[0].self_attn.o_proj, dense.model.layers[0].mlp.down_proj):
        matrix.weight[0] = 0  # So channel 0 still marks the token in the next layer.
    dense.model.layers[1].self_attn.v_proj.weight[0, 0] = 1e6
    dense.model.layers[1].self_attn.o_proj.weight[:, 0:48:16] /= 1e6
    model = native(foveal.enable(copy.deepcopy(dense)), memory=memory, folder=tmp_path)
    texts = [text(150), [*text(140), loud, *text(9)], text(150)]
    caches = [model.new_cache() for _ in texts]
    model.forward([Span(x[:100], cache) for x, cache in zip(texts, caches, strict=True)])
    spans = [Span(x[100:], cache, 50) for x, cache in zip(texts, caches, strict=True)]
    logits = torch.from_numpy(model.forward(spans)).split(50)

    types = [[cache.index(layer).dtype for layer in range(3)] for cache in caches]
    assert types == [["float16"] * 3, ["float16", "float32", "float16"], ["float16"] * 3]
    assert divergence(logits[1], dense(torch.tensor(texts[1:2])).logits[0, 100:]) < 1e-4
    for ids, together in zip(texts, logits, strict=True):
        for stops in ([150], [139, 141, 150]):
            assert torch.equal(together, logits_in_chunks(model, ids, stops)[100:])


def test_a_budget_changes_no_bit_and_refuses_a_text_that_is_too_long(tmp_path):
    enabled, ids = foveal.enable(varied()), text(1100)
    free, held = native(enabled, 0.01), native(enabled, 0.01, memory=400_000, folder=tmp_path)
    cache, stops = held.new_cache(), [700, 1099, 1100]
    expected = logits_in_chunks(free, ids, stops)
    assert torch.equal(logits_in_chunks(held, ids, stops, cache), expected)
    assert cache.index(0).paged is not None
    assert held.cache_bytes(1100, 0) <= 400_000
    free.check_budget(100_000)
    with pytest.raises(BudgetError):
        held.check_budget(100_000)


def test_a_step_reads_the_head_and_the_busy_experts():
    model = native(foveal.enable(varied("granitemoe", tie_word_embeddings=True)))
    attention, norms, router, expert = 2 * 96 * (96 + 32), 2 * 96, 4 * 96, 3 * 64 * 96
    floats = 2 * (attention + norms + router + 2 * expert) + 96 + VOCAB * 96
    assert model.weight_bytes_per_token == 4 * floats
    assert model.layer_weights_per_token == 2 * (attention + router + 2 * expert)


@dataclass
class Recorder:
    layers: list
    seen: dict = field(default_factory=dict)

    def on_layer_input(self, layer, hidden):
        self.seen[layer] = torch.from_numpy(hidden.copy())


def test_observers_see_their_own_spans_inputs_and_change_nothing():
    dense, texts = varied("granite", num_hidden_layers=3), [text(5), text(8), text(20)]
    model = native(foveal.enable(copy.deepcopy(dense)))
    observers = [Recorder([2, 0]), None, Recorder([1, 2])]
    pairs = list(zip(texts, observers, strict=True))
    logits = model.forward([Span(ids, model.new_cache(), 1, observer) for ids, observer in pairs])
    assert np.array_equal(logits, model.forward([Span(x, model.new_cache(), 1) for x in texts]))
    for ids, observer in pairs[::2]:
        states = dense(torch.tensor([ids]), output_hidden_states=True).hidden_states
        expected = {layer: states[layer][0] for layer in observer.layers}
        torch.testing.assert_close(observer.seen, expected, atol=0.03, rtol=0)


def test_a_cache_is_sound_after_an_observer_raises(model):
    class Failing(Recorder):
        def on_layer_input(self, layer, hidden):
            raise KeyboardInterrupt

    ids, cache = text(200), model.new_cache()
    model.forward([Span(ids[:100], cache)])
    with pytest.raises(KeyboardInterrupt):
        model.forward([Span(text(90), cache, 1, Failing([1]))])
    cache.truncate(100)
    expected = logits_in_chunks(model, ids, [200])[100:]
    assert torch.equal(logits_in_chunks(model, ids[100:], [100], cache), expected)


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ({"tokens": [3, VOCAB]}, "token id 128 is not among the model's 128"),
        ({"tokens": [-1]}, "token id -1"),
        ({"tokens": []}, "at least one token"),
        ({"num_logits": 3}, "cannot give 3 logits"),
        ({"num_logits": -1}, "cannot give -1 logits"),
        ({"cache": []}, "a cache of its own"),
        ({"observer": Recorder([2])}, "layer 2 is not among"),
    ],
)
def test_a_bad_span_is_refused_and_changes_no_cache(model, span, message):
    cache = model.new_cache()
    bad = Span(**{"tokens": [3, 4], "cache": model.new_cache()} | span)
    with pytest.raises(FovealError, match=message):
        model.forward([Span([5], cache), bad])
    assert len(cache) == 0


def test_a_shared_or_foreign_cache_is_refused(model):
    cache = model.new_cache()
    with pytest.raises(FovealError, match="a cache of its own"):
        model.forward([Span([5], cache), Span([6], cache)])
    for changes in (
        {"num_key_value_heads": 1},
        {"num_hidden_layers": 1},
        {"variant": "ministral"},
        {"variant": "lfm2"},
    ):
        other = native(foveal.enable(varied(**changes)))
        with pytest.raises(ValueError, match="a model of other sizes"):
            model.forward([Span([5], other.new_cache())])


def test_a_weight_that_no_block_takes_is_refused():
    config, weights = export(foveal.enable(varied()))
    weights["model.layers.1.self_attn.sinks"] = weights["model.norm.weight"]
    with pytest.raises(FovealError, match=r"no place for model\.layers\.1\.self_attn\.sinks"):
        NativeModel(config, weights, name="tiny", threshold=0.0, fingerprint=str)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 200}, r"embed_tokens.weight is \[128, 96\], but the config says \[200"),
        ({"num_hidden_layers": 3}, "not one for each of 3 layers"),
        ({"kv_heads": [2, 4]}, "6 heads do not divide"),
        ({"num_experts_per_tok": 5}, "5 of only 4 experts"),
        ({"head_dims": [16, 24]}, r"layers.1.self_attn.q_proj.weight is \[96, 96\]"),
        ({"num_local_experts": 3}, r"router.weight is \[4, 96\]"),
        ({"hidden_size": "96"}, "not a positive integer"),
        ({"rms_norm_eps": None}, "not a finite number"),
        ({"model_type": "gpt2"}, "gpt2 has no native layer"),
        ({"ropes": {"all": {"frequencies": "fast"}}}, "not a number for each pair"),
        ({"ropes": {}}, "no RoPE frequencies for model.layers.0"),
        ({"ropes": None}, "no RoPE frequencies"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_refused(changes, message):
    config, weights = export(foveal.enable(varied("granitemoe")))
    with pytest.raises(FovealError, match=message):
        NativeModel(config | changes, weights, name="tiny", threshold=0.0, fingerprint=str)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (("float32", (4, 8), np.zeros(31, np.float32)), "takes 32 of float32, not 31"),
        (("float32", (4,), np.zeros(4)), "not 4 of float64"),
        (("float32", (4,), np.zeros(8, np.float32)[::2]), "contiguous"),
        (("float32", (4,), np.zeros(17, np.uint8)[1:].view(np.float32)), "aligned"),
        (("float32", (-2, -2), np.zeros(4, np.float32)), "cannot have the shape"),
        (("int8", (32, 32), np.zeros(1024, np.uint8)), "takes 1,216 of uint8"),
        (("int4", (32, 32), np.zeros(512, np.uint8)), "no 'int4' weight format"),
    ],
)
def test_a_weight_must_fill_its_shape(fields, message):
    with pytest.raises(FovealError, match=message):
        Weight(*fields)


def test_weights_may_be_read_only_and_outlive_their_model(reload):
    loaded, ids = reload(varied(), weights="rot8", cache_dtype=None), tokens(20)
    expected, (config, weights) = loaded(ids).logits[0], export(loaded)
    for weight in weights.values():
        weight.data.flags.writeable = False
    digests = iter(["first", "second"])
    model = NativeModel(config, weights, name="tiny", threshold=0.0, fingerprint=digests.__next__)
    del loaded, weights, weight
    gc.collect()
    assert torch.equal(logits_in_chunks(model, ids[0].tolist(), [20]), expected)
    assert model.fingerprint == model.fingerprint == "first"
