"""enable, disable, and the calls that must leave the index."""

import copy
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM

import foveal

from helpers.models import assert_same, enabled, stepwise, tiny, tokens


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_disable_restores_the_model(implementation):
    model, ids = tiny().train(), tokens(700)
    model.set_attn_implementation(implementation)
    expected, attributes = model(ids).logits, set(vars(model.model))
    foveal.enable(model, threshold=0.5)
    foveal.enable(model)
    assert foveal.status(model).threshold == 0.01
    assert not torch.equal(model(ids).logits, expected)
    foveal.disable(foveal.disable(model))
    assert torch.equal(model(ids).logits, expected)
    assert model.config._attn_implementation == implementation
    assert set(vars(model.model)) == attributes
    assert not model.model._forward_pre_hooks
    assert all(module.training for module in model.modules())
    assert not foveal.status(model).enabled


@pytest.mark.parametrize("leave", [foveal.disable, lambda m: m.set_attn_implementation("sdpa")])
def test_a_cache_outlives_the_index_path(leave):
    dense, ids = tiny(), tokens(200)
    model = enabled(dense)
    cache = model(ids[:, :150]).cache
    leave(model)
    assert_same(model(ids[:, 150:], cache=cache).logits, dense(ids).logits[:, 150:])
    assert all(layer.path == "exact" for layer in foveal.status(model).layers)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_have_their_own_settings(clone):
    model, ids = enabled(tiny(), 0.01), tokens(700)
    other, expected = clone(model), model(ids).logits
    assert torch.equal(other(ids).logits, expected)
    foveal.disable(other)
    assert not other.model._forward_pre_hooks
    assert torch.equal(model(ids).logits, expected)


def test_a_saved_model_loads_as_a_plain_one(tmp_path):
    enabled(tiny()).save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("dtype", "stored", "tolerance"),
    [
        (torch.float32, torch.float16, 0.02),
        (torch.float16, torch.float16, 0.1),
        (torch.bfloat16, torch.bfloat16, 0.5),
    ],
)
def test_storage_is_sixteen_bit_by_default(dtype, stored, tolerance):
    model, ids = tiny(), tokens(100)
    expected = model(ids).logits
    out = foveal.enable(model.to(dtype))(ids)
    assert out.cache.layers[0].index.cache_dtype == stored
    torch.testing.assert_close(out.logits.float(), expected, atol=tolerance, rtol=0)


def test_a_cache_may_choose_its_own_type():
    model = foveal.enable(tiny())
    cache = foveal.Cache(model, cache_dtype=torch.float32)
    model(tokens(5), cache=cache)
    assert cache.layers[0].index.cache_dtype == torch.float32


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_full_mask_is_obeyed(additive, implementation):
    dense, ids = tiny(), tokens(60, batch=2)
    dense.set_attn_implementation(implementation)
    visible = torch.arange(60) >= torch.tensor([[0], [23]])
    mask = torch.ones(60, 60, dtype=torch.bool).tril() & visible[:, None, None]
    if additive:
        mask = torch.where(mask, 0, torch.finfo(torch.float32).min)
    with pytest.warns(UserWarning, match="the mask is more than"):
        logits = enabled(dense)(ids, attention_mask=mask).logits
    assert logits.isfinite().all()
    assert_same(logits[:1], dense(ids[:1]).logits)
    assert_same(logits[1:, 23:], dense(ids[1:, 23:]).logits)


@pytest.mark.filterwarnings("ignore:Foveal is using exact")
def test_packed_sequences_stay_apart():
    dense, ids = tiny(), tokens(60)
    positions = torch.arange(30).repeat(1, 2)
    logits = enabled(dense)(ids, position_ids=positions, use_cache=False).logits
    assert_same(logits[:, 30:], dense(ids[:, 30:]).logits)


def test_attention_weights_on_request():
    dense, ids = tiny(), tokens(30)
    with pytest.warns(UserWarning, match="weights were asked for"):
        weights = enabled(dense)(ids, output_attentions=True).attentions
    assert_same(weights, dense(ids, output_attentions=True).attentions)


def test_gradients_take_exact_attention():
    dense, ids = tiny(), tokens(700)
    model = foveal.enable(copy.deepcopy(dense))
    with torch.enable_grad():
        stepwise(dense, ids, [600, 700]).square().mean().backward()
        with pytest.warns(UserWarning, match="needs gradients"):
            stepwise(model, ids, [600, 700]).square().mean().backward()
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_is_exact_in_both_passes():
    dense, ids = tiny(), tokens(700)
    model = enabled(dense, 0.01).train()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    with torch.enable_grad():
        assert_same(model(ids).logits, dense(ids).logits)


def test_attention_weights_by_configuration():
    dense, ids = tiny(output_attentions=True), tokens(30)
    with pytest.warns(UserWarning, match="weights were asked for"):
        assert_same(enabled(dense)(ids).attentions, dense(ids).attentions)


def test_mistakes_are_named():
    model = tiny()
    with pytest.raises(ValueError, match=r"call foveal\.enable"):
        foveal.Cache(model)
    with pytest.raises(ValueError, match="from 0 to 1"):
        foveal.enable(model, threshold=2)
    with pytest.raises(TypeError, match="transformers model, not str"):
        foveal.enable("gpt2")
    with pytest.warns(UserWarning, match="on meta"):
        foveal.enable(model.to("meta"))
