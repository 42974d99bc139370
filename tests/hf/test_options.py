"""Options in a config that the native blocks do not know."""

import pytest
from transformers import AutoConfig

import foveal
from foveal.hf.native import options
from foveal.hf.native.export import why_not_native
from foveal.loading.opened import open_model
from foveal.models.families import FAMILIES
from foveal.models.native import NativeModel

from helpers.families import varied
from helpers.models import assert_same, tokens

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_option_that_transformers_declares_is_accounted_for(family):
    """A new release of transformers that adds one fails here, before users meet the slow path."""
    known = {*options._RESOLVED, *FAMILIES[family].fields, "use_cache"}
    config = AutoConfig.for_model(family)
    known |= {config.attribute_map.get(name, name) for name in known}
    unknown = {name for name in config.to_dict() if not options._HARMLESS.fullmatch(name)} - known
    assert not unknown


def test_an_option_that_transformers_acts_on_sends_the_model_through_it(reload):
    dense, ids = varied("qwen2", attention_chunk_size=8), tokens(30)
    with pytest.warns(UserWarning, match="attention_chunk_size"):
        model = reload(dense)
    assert "attention_chunk_size" in foveal.status(model).unfused_reason
    assert "attention_chunk_size" in why_not_native(model)
    assert_same(model(ids, use_cache=False).logits, dense(ids, use_cache=False).logits)


def test_an_option_that_a_later_transformers_declares(reload, monkeypatch):
    family = FAMILIES["gpt_oss"]
    older = tuple(field for field in family.fields if field != "hidden_act")
    monkeypatch.setitem(FAMILIES, "gpt_oss", type(family)(family.blueprint, older))
    assert foveal.status(reload(varied("gpt_oss"))).unfused_reason is None  # At its default.
    with pytest.warns(UserWarning, match="sets hidden_act"):
        assert foveal.status(reload(varied("gpt_oss", hidden_act="relu"))).unfused_reason


@pytest.mark.parametrize("changes", [{"use_qk_norm": True}, {"rope_interleaved": True}], ids=str)
def test_an_option_that_nothing_applies_is_named_at_every_start(save_tiny, changes):
    folder = str(save_tiny(**changes))
    for _ in range(2):
        with pytest.warns(
            UserWarning, match=f"sets {next(iter(changes))}, which neither"
        ) as caught:
            model, _ = open_model(folder, "rot8").load(0)
        assert (type(model), len(caught)) == (NativeModel, 1)


def test_notes_and_settings_for_training_pass_in_silence(reload):
    notes = {"unsloth_fixed": True, "init_method": "mup", "rope_interleaved": False, "top_k": None}
    assert foveal.status(reload(varied(**notes, attention_dropout=0.1))).unfused_reason is None


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 4096}),
        ("gemma3_text", {"is_decoder": False, "pruned_heads": {}, "torchscript": False}),
        ("qwen3_5_text", {"output_gate_type": "swish", "attn_output_gate": True}),
        ("qwen3_moe", {"use_qk_norm": True, "shared_expert_intermediate_size": 0}),
    ],
)
def test_options_that_only_say_what_the_family_does_pass_in_silence(reload, family, published):
    assert foveal.status(reload(varied(family, **published))).unfused_reason is None
