"""Each architecture keeps its own rules, on the index or off it."""

import pytest
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, BertConfig, T5Config

import foveal

from helpers.models import (
    FAMILIES,
    HYBRID,
    LATENT,
    NO_GQA,
    SHARING,
    assert_same,
    divergence,
    enabled,
    stepwise,
    tiny,
    tokens,
)

WINDOW = "sliding window"
REASONS = {family: [WINDOW, None] for family in ("gemma2", "gemma3_text", "gpt_oss")}

pytestmark = pytest.mark.filterwarnings(
    "ignore:Foveal can serve no layer", "ignore:.*the mask is more"
)


def reasons(model):
    return [layer.reason for layer in foveal.status(model).layers]


@pytest.mark.parametrize("family", FAMILIES)
def test_threshold_zero_matches_eager(family):
    dense, ids = tiny(family), tokens(700, batch=2)
    model, expected = enabled(dense), dense(ids).logits
    assert_same(model(ids).logits, expected)
    assert_same(model(ids, use_cache=False).logits, expected)
    assert_same(stepwise(model, ids, [1, 2, 130, 680, 697, 699, 700]), expected)
    assert reasons(model) == REASONS.get(family, [None, None])
    assert foveal.status(model).exact_fraction == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_default_threshold_stays_close_through_the_codes(family):
    dense, ids = tiny(family), tokens(1300)
    model = enabled(dense, 0.01)
    logits, expected = stepwise(model, ids, [1290, 1299, 1300]), dense(ids).logits
    assert_same(logits[:, :512], expected[:, :512])
    limit = 0.02 if "moe" in family else 0.01  # Its figure is that of a few flipped routes.
    assert 0 < divergence(logits[:, 512:], expected[:, 512:]) < limit
    assert foveal.status(model).exact_fraction < 0.8


@pytest.mark.parametrize(
    ("family", "changes", "served"),
    [
        ("mistral", {"sliding_window": 24}, [False, False]),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
            [True, False],
        ),
        ("phi3", {"sliding_window": 8192}, [True, True]),
        ("mistral", {"sliding_window": 160, "max_position_embeddings": 160}, [True, True]),
        ("gemma2", {"attn_logit_softcapping": None}, [False, True]),
        ("phimoe", {"sliding_window": 24, "num_local_experts": 2}, [False, False]),
        ("qwen3_5_text", HYBRID, [False, True]),
        ("gemma4_text", SHARING, [False, True] * 2),
        ("deepseek_v3", LATENT, [False, False]),
        ("diffllama", {}, [False, False]),
        ("gpt_neox", NO_GQA, [False, False]),
        ("bloom", NO_GQA, [False, False]),
        ("gpt2", NO_GQA, [True, True]),
    ],
)
def test_unusual_layers_stay_correct(family, changes, served):
    dense, ids = tiny(family, **changes), tokens(200, batch=2)
    model = enabled(dense)
    assert [layer.path == "index" for layer in foveal.status(model).layers] == served
    assert [reason is None for reason in reasons(model)] == served
    stops = [150, 166, 199, 200]
    assert_same(stepwise(model, ids, stops), stepwise(dense, ids, stops))


def test_status_names_the_layers_and_their_reasons():
    assert str(foveal.status(enabled(tiny("qwen3_5_text", **HYBRID), 0.02))).splitlines()[1:3] == [
        "  layers 0: exact (linear attention)",
        "  layers 1: index",
    ]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_mixed_layers_under_padding(implementation):
    dense = tiny("gemma3_text")
    dense.set_attn_implementation(implementation)
    ids = tokens(90, batch=2)
    mask = (torch.arange(90) >= torch.tensor([[0], [50]])).long()
    logits, expected = (m(ids, attention_mask=mask).logits for m in (enabled(dense), dense))
    assert_same(logits[mask.bool()], expected[mask.bool()])


def test_bidirectional_model_is_left_alone():
    config = BertConfig(vocab_size=128, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
    dense, ids = AutoModel.from_config(config).eval(), tokens(40)
    with pytest.warns(UserWarning, match="no layer of this model"):
        model = enabled(dense)
    assert torch.equal(model(ids).last_hidden_state, dense(ids).last_hidden_state)


def test_decoder_made_bidirectional_is_left_alone():
    dense, ids = tiny(is_causal=False), tokens(40)
    assert_same(enabled(dense)(ids).logits, dense(ids).logits)


def test_encoder_decoder_is_refused():
    config = T5Config(vocab_size=32, d_model=16, d_ff=16, num_layers=1, num_heads=2)
    with pytest.raises(ValueError, match="encoder-decoder"):
        foveal.enable(AutoModelForSeq2SeqLM.from_config(config))
