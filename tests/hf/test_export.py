"""What `NativeModel` takes from a transformers model, and the reasons why it cannot."""

import pytest
import torch
from torch import nn

import foveal
from foveal.errors import FovealError
from foveal.hf.native.export import export, why_not_native

from helpers.models import HYBRID, tiny, tokens

PARTIAL = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4, "partial_rotary_factor": 0.5}


@pytest.mark.parametrize("weights", ["rot8", "float32"])
def test_weights_are_views_and_tied_ones_are_one(reload, weights):
    model = reload(tiny(tie_word_embeddings=True), weights=weights, cache_dtype=None)
    model(tokens(3), output_hidden_states=True)  # transformers leaves idle hooks behind.
    _, found = export(model)
    assert found["lm_head.weight"] is found["model.embed_tokens.weight"]
    tensors = (*model.parameters(), *model.buffers())
    assert {weight.address for weight in found.values()} <= {x.data_ptr() for x in tensors}


@pytest.mark.filterwarnings("ignore:Foveal can serve no layer")
@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("olmo", {}, "olmo has no native layer"),
        ("llama", {"hidden_act": "gelu"}, "the activation is gelu"),
        ("granitemoe", {"hidden_act": "relu"}, "the activation is relu"),
        ("llama", {"sliding_window": 24}, "sets sliding_window"),
        (
            "phi3",
            {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24},
            "sets layer_types",
        ),
        ("qwen3_5_text", HYBRID, "a head in model.layers.0.linear_attn is 8"),
        ("llama", {"rope_parameters": PARTIAL}, "the model failed"),
        ("llama", {"head_dim": 12}, "head_dim is 12"),
        ("llama", {"is_causal": False}, "not causal"),
    ],
)
def test_a_config_that_the_blocks_would_not_follow(family, changes, reason):
    model = foveal.enable(tiny(family, **changes))
    assert reason in why_not_native(model)
    with pytest.raises(FovealError, match=reason):
        export(model)


EDITS = {
    "not enabled": foveal.disable,
    "training mode": nn.Module.train,
    "torch.bfloat16": nn.Module.bfloat16,
    "cache_dtype": lambda model: foveal.enable(model, cache_dtype=torch.float32),
    "switched to sdpa": lambda model: model.set_attn_implementation("sdpa"),
    "has a hook": lambda model: model.lm_head.register_forward_hook(print),
    "a module has a hook": lambda model: model.model.register_forward_pre_hook(print),
    "number of layers": lambda model: model.model.layers.pop(1),
    "scaling is 2": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 2),
    "embedding_multiplier is 5": lambda model: setattr(model.model, "embedding_multiplier", 5),
    "Identity stands in place": lambda model: setattr(model.model, "norm", nn.Identity()),
    "lm_head is a torch": lambda model: setattr(model, "lm_head", nn.Sequential(model.lm_head)),
    "limits the norm": lambda model: setattr(model.model.embed_tokens, "max_norm", 1.0),
}


@pytest.mark.parametrize("reason", EDITS)
def test_an_edit_that_the_blocks_would_not_follow(reason):
    model = foveal.enable(tiny("granite"))
    assert why_not_native(model) is None
    EDITS[reason](model)
    assert reason in why_not_native(model)


def test_offloaded_experts(reload):
    model = reload(tiny("granitemoe"), weights="rot8", cache_dtype=None, experts="50%")
    assert why_not_native(model) == "its experts are offloaded"
