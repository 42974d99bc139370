"""Causal layers inside transformers models."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache

import foveal
from foveal.convert.converted import Recipe, learned
from foveal.convert.mixers import heads_of, install, twin
from foveal.errors import FovealError
from foveal.hf.caching.sizes import Footprint, cache_bytes
from foveal.nn.attention import Attention

from helpers.layers import work_of
from helpers.models import LONGROPE, assert_same, stepwise, tiny, tokens

RECIPES = [Recipe("linear", 7, 2), Recipe("hybrid", 7, 2, 2), Recipe("orthros", 7, 2)]


@pytest.fixture(params=RECIPES, ids=lambda recipe: recipe.form)
def model(request):
    converted = request.param.apply(tiny())
    for tensor in learned(converted).values():
        tensor.data += 0.1 * torch.randn_like(tensor)
    return converted


def generate(model, ids, **options):
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, **options}
    return model.generate(ids, **options)[:, ids.shape[1] :]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "granite", "granitemoe"])
@pytest.mark.parametrize("form", ["local", "linear", "orthros"])
def test_a_window_that_covers_the_text_changes_nothing(family, form):
    original, ids = tiny(family), tokens(33, batch=2)
    converted = Recipe(form, 30, 3).apply(twin(original))
    assert_same(converted(ids).logits, original(ids).logits)


def test_scaled_rope_is_kept():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    original, ids = tiny(rope_parameters={**rope, "rope_theta": 1e4}), tokens(33)
    assert_same(Recipe("local", 33, 0).apply(twin(original))(ids).logits, original(ids).logits)


def test_a_window_equals_the_stock_model_under_a_mask():
    original, ids = tiny(), tokens(50)
    i, j = torch.arange(50)[:, None], torch.arange(50)
    mask = torch.where((j <= i) & ((i - j < 7) | (j < 2)), 0, -torch.inf)[None, None]
    converted = Recipe("local", 7, 2).apply(twin(original))
    assert_same(converted(ids).logits, original(ids, attention_mask=mask).logits)


def test_orthros_with_one_layer_equals_the_original_at_any_window():
    original, ids = tiny(num_hidden_layers=1), tokens(50)
    assert_same(Recipe("orthros", 1, 0).apply(twin(original))(ids).logits, original(ids).logits)


def test_orthros_equals_the_stock_model_on_both_streams_under_one_mask():
    original, ids = tiny(num_hidden_layers=3), tokens(40)
    i, j = torch.arange(40)[:, None], torch.arange(40)
    seen = torch.zeros(80, 80, dtype=torch.bool)
    seen[:, :40] = torch.cat([(j <= i) & ((i - j < 7) | (j < 2)), j <= i])
    expected = original(
        ids.repeat(1, 2),
        attention_mask=torch.where(seen, 0, -torch.inf)[None, None],
        position_ids=j.repeat(1, 2),
    ).logits[:, 40:]
    converted = Recipe("orthros", 7, 2).apply(twin(original))
    assert_same(converted(ids).logits, expected)
    assert_same(converted(ids, logits_to_keep=3).logits, expected[:, -3:])
    assert_same(converted(ids, logits_to_keep=99).logits, expected)
    assert_same(converted(ids, logits_to_keep=torch.tensor([4, 30])).logits, expected[:, [4, 30]])


def test_cached_steps_equal_one_pass(model):
    ids = tokens(45, batch=2)
    assert_same(stepwise(model, ids, [1, 20, 21, 22, 45]), model(ids, use_cache=False).logits)


def test_padding_anywhere_is_as_if_absent(model):
    ids, mask = tokens(40, batch=3), torch.ones(3, 40, dtype=torch.long)
    mask[0, :23] = mask[1, 10:21] = mask[1, -4:] = 0
    first = model(ids[:, :20], attention_mask=mask[:, :20], use_cache=True)
    second = model(ids[:, 20:], attention_mask=mask, cache=first.cache)
    logits = torch.cat([first.logits, second.logits], dim=1)
    for row, real in enumerate(mask.bool()):
        assert_same(logits[row, real], model(ids[None, row, real]).logits[0])


@pytest.mark.parametrize("beams", [1, 3])
def test_generate_agrees_with_and_without_a_cache_and_padding(model, beams):
    ids = tokens(25, batch=2)
    mask = torch.arange(25) >= torch.tensor([[0], [9]])
    both = generate(model, ids, attention_mask=mask.long(), num_beams=beams)
    for row, real in enumerate(mask):
        alone = generate(model, ids[None, row, real], use_cache=False, num_beams=beams)
        assert torch.equal(both[row], alone[0])


def test_prefill_in_generate_is_linear(model):
    short, long = (
        work_of(lambda n=n: generate(model, tokens(n), max_new_tokens=1)) for n in (256, 1024)
    )
    assert long < 4.3 * short


def test_drafts_are_verified_or_refused(model):
    ids = tokens(9).repeat(1, 3)
    if model.config.foveal_conversion["form"] == "orthros":
        assert torch.equal(generate(model, ids, prompt_lookup_num_tokens=3), generate(model, ids))
    else:
        with pytest.raises(ValueError, match=r"crop|give tokens back"):
            generate(model, ids, prompt_lookup_num_tokens=3)


@pytest.mark.filterwarnings("ignore:Foveal emptied")
def test_generate_goes_on_from_a_filled_cache(model):
    ids, ways = tokens(9).repeat(1, 3), [{"num_beams": 3}]
    if model.config.foveal_conversion["form"] == "orthros":
        ways.append({"prompt_lookup_num_tokens": 3})
    for options in ways:
        cache = foveal.Cache(foveal.enable(model))
        model(ids[:, :15], cache=cache)
        expected = generate(model, ids, **options)
        assert torch.equal(generate(model, ids, cache=cache, **options), expected)


def test_copies_and_saved_caches_go_on_alike(model, tmp_path):
    ids, cache = tokens(30), foveal.Cache(foveal.enable(model))
    model(ids[:, :21], cache=cache)
    cache.save(tmp_path / "cache")
    expected = model(ids).logits[:, 21:]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        loaded = foveal.Cache.load(tmp_path / "cache", other)
        assert_same(other(ids[:, 21:], cache=loaded).logits, expected)
    assert "converted to" in str(foveal.status(model))


def test_the_servers_estimate_bounds_the_cache(model):
    sample, full = (model(tokens(length), use_cache=True).cache for length in (1, 300))
    assert cache_bytes(full) <= Footprint(sample, 1, 1024)(300) < 2 * cache_bytes(full)


def test_caches_do_not_cross_between_models(model):
    plain, ids = tiny(), tokens(5)
    if model.config.foveal_conversion["form"] != "orthros":
        with pytest.raises(FovealError, match="filled itself"):
            model(ids, cache=plain(ids, use_cache=True).cache)
        with pytest.raises(FovealError, match="belongs to a converted model"):
            plain(ids, cache=model(ids, cache=DynamicCache()).cache)
    with pytest.raises(FovealError, match="packed sequences"):
        model(ids, position_ids=torch.tensor([[0, 1, 0, 1, 2]]), use_cache=False)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gpt2", {}, "not laid out"),
        ("phi3", {}, "qkv_proj"),
        ("gemma2", {}, "sliding window"),
        ("llama", LONGROPE, "longrope"),
        ("stablelm", {"partial_rotary_factor": 0.5}, "part of a head"),
    ],
)
def test_other_attention_is_refused_by_name(family, changes, reason):
    with pytest.raises(FovealError, match=reason):
        heads_of(tiny(family, **changes))


def test_one_layer_is_needed_for_each():
    plain = tiny()
    with pytest.raises(FovealError, match="2 layers, not 1"):
        install(plain, [Attention(heads_of(plain)[0])])
