import json
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import foveal

from helpers.models import EXPERTS, HYBRID, assert_same, divergence, stepwise, tiny, tokens

pytestmark = pytest.mark.filterwarnings("ignore:Foveal can serve no layer")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"head_dim": ..., "num_key_value_heads": ...}),
        ("mixtral", EXPERTS),
        ("olmo", {}),
        ("mamba", {}),
        ("qwen3_5_text", HYBRID),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"head_dim": 10}),
    ],
)
def test_other_architectures_go_module_by_module(reload, family, changes):
    dense, ids = tiny(family, **changes), tokens(80)
    expected = dense(ids).logits
    assert_same(reload(dense)(ids).logits, expected)
    model = reload(dense, weights="rot8")
    stops = [78, 79, 80] if family == "mamba" else [70, 79, 80]  # It goes on a token at a time.
    assert 0 < divergence(stepwise(model, ids, stops), expected) < 0.03
    assert foveal.status(model).weights == "rot8"
    assert foveal.status(model).unfused_reason


@pytest.mark.parametrize("family", ["llama", "granitemoe", "mixtral"])
def test_only_norms_and_routers_keep_their_floats(reload, family):
    model = reload(tiny(family, tie_word_embeddings=True), weights="rot8")
    assert all(p.ndim == 1 or len(p) <= 8 for p in model.parameters())
    model.tie_weights()
    assert len(pickle.dumps(model)) < 2 * sum(buffer.nbytes for buffer in model.buffers())
    assert model.lm_head.packed is model.model.embed_tokens.packed


def test_a_sixteen_bit_checkpoint_computes_in_float32(reload, tmp_path):
    model = reload(tiny("gemma3_text").bfloat16(), weights="rot8")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    assert model(tokens(5)).logits.dtype == torch.float32
    for name, buffer in plain.named_buffers():
        assert torch.equal(model.get_buffer(name), buffer)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_rounded_model_saves_as_plain_floats(reload, tmp_path, family):
    dense, ids = tiny(family, tie_word_embeddings=True), tokens(50)
    reload(dense, weights="rot8").save_pretrained(tmp_path / "saved")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert 0 < divergence(plain(ids).logits, dense(ids).logits) < 0.05  # A close route may flip.
    saved = plain.state_dict()
    assert all((saved[k] - x).norm() <= 0.007 * x.norm() for k, x in dense.state_dict().items())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives mapped pages back")
def test_loading_never_holds_the_float_weights(tmp_path):
    tiny(hidden_size=768, intermediate_size=2048, num_hidden_layers=12).save_pretrained(tmp_path)
    code = """
import sys, foveal.loading.checkpoint, transformers.models.llama.modeling_llama
from foveal.system import peak_memory
before = peak_memory()
foveal.load(sys.argv[1])
print(peak_memory() - before)
"""
    peak = int(subprocess.check_output([sys.executable, "-c", code, tmp_path]))
    assert peak < 0.5 * (tmp_path / "model.safetensors").stat().st_size


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "saved", "change", "tensor"),
    [
        ("llama", {}, {"num_hidden_layers": 1}, "layers.1.input_layernorm.weight"),
        ("llama", {"attention_bias": True}, {"attention_bias": False}, "k_proj.bias"),
        ("qwen3", {}, {"model_type": "llama"}, "k_norm.weight"),
        ("mixtral", EXPERTS, {"num_hidden_layers": 1}, "layers.1.input_layernorm.weight"),
    ],
)
@pytest.mark.parametrize("bare", [False, True])
def test_weights_that_the_config_leaves_out_are_refused(
    tmp_path, family, saved, change, tensor, bare
):
    model = tiny(family, tie_word_embeddings=True, **saved)
    (model.base_model if bare else model).save_pretrained(tmp_path)
    change_config(tmp_path, **change)
    with pytest.raises(ValueError, match=f"has no place for .*{tensor}"):
        foveal.load(tmp_path)


@pytest.mark.parametrize(
    "tensor",
    [
        "v_head.summary.weight",
        "vision_tower.layers.0.fc.weight",
        "model.layers.0.self_attn.bias",  # A causal mask.
        "model.layers.2.eh_proj.weight",  # Of a layer that drafts.
    ],
)
def test_tensors_that_no_answer_needs_are_only_named(tmp_path, tensor):
    dense, ids, file = tiny(num_nextn_predict_layers=1), tokens(9), tmp_path / "model.safetensors"
    dense.save_pretrained(tmp_path)
    save_file(load_file(file) | {tensor: torch.ones(3)}, file)
    with pytest.warns(UserWarning, match=f"not used, such as {tensor}"):
        model = foveal.load(tmp_path, weights="float32", cache_dtype=torch.float32)
    assert_same(model(ids).logits, dense(ids).logits)


def test_mistakes_are_named(reload, tmp_path):
    with pytest.raises(ValueError, match="'rot8', 'int8', 'int4' or 'float32', not 'int3'"):
        reload(tiny(), weights="int3")
    with pytest.raises(ValueError, match=r"no config\.json"):
        foveal.load(tmp_path)
    with pytest.raises(IndexError, match="row 128"):
        reload(tiny(), weights="rot8")(torch.tensor([[128]]))
    weights = tmp_path / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cannot load the weights"):
        foveal.load(tmp_path / "model")
