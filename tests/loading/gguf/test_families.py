"""Every native family opens from a GGUF, and computes what its weights do in transformers."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import foveal
from foveal.errors import FovealError
from foveal.loading.checkpoint import Checkpoint
from foveal.models.families import FAMILIES

from helpers.families import YARN
from helpers.gguf_files import GgufFile, assert_runs_as, refusal, varied
from helpers.models import MIXED, assert_same, tokens

_GEMMA = {"query_pre_attn_scalar": 16}
_GEMMA4 = {"vocab_size_per_layer_input": 1024, "hidden_size_per_layer_input": 32}
_TWO_GLOBAL = MIXED["layer_types"] * 2
_MAMBA = {"mamba_n_heads": 4}
_ATTENDS = {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
_DELTA = {"linear_value_head_dim": 32, "linear_num_value_heads": 6}
_GROWING = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 20}
_GROWING |= {"rope_theta": 1e4, "llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
_LONG = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [2.0, 3.0, 5.0, 9.0]}
_LINEAR = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}

# A variant of helpers/families.py, what else its model sets, and further keys of its file.
CASES = {
    **{family: (family, {}, {}) for family in FAMILIES},
    "tied": ("tied", {}, {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "mistral": ("mistral", {"head_dim": 32}, {}),
    "one window": ("mistral", {"sliding_window": 24}, {}),
    "qwen3": ("qwen3", {"head_dim": 32}, {}),
    "dense and sparse": ("qwen3_moe", {"mlp_only_layers": [0]}, {}),
    "partial rope": ("partial rope", {}, {}),
    "longrope": (
        "partial rope",
        {"original_max_position_embeddings": 32}
        | {"rope_parameters": {"rope_type": "longrope", "attention_factor": 1.2, **_LONG}},
        {"rope.scaling.original_context_length": 32, "rope.scaling.attn_factor": 1.2},
    ),
    "ministral3": (
        "ministral3",
        {"rope_parameters": _GROWING, "max_position_embeddings": 320},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0}
        | {"rope.scaling.original_context_length": 20, "rope.scaling.yarn_log_multiplier": 1.0}
        | {"attention.temperature_scale": 0.3},
    ),
    "gemma2": ("gemma2", _GEMMA, {}),
    "gemma3_text": (
        "gemma3_text",
        _GEMMA | {"rope_parameters": _LINEAR},
        {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
    "gemma4_text": ("gemma4_text", _GEMMA4, {}),
    "gemma 4 mixture": ("gemma 4 mixture", MIXED | {"num_hidden_layers": 2}, {}),
    "gpt_oss": (
        "gpt_oss",
        {"swiglu_limit": 7.0, "max_position_embeddings": 131072, "intermediate_size": 96},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
        | {"rope.scaling.original_context_length": 4096},
    ),
    "granitemoehybrid": ("granitemoehybrid", _MAMBA, {}),
    "mamba with biases": ("mamba with biases", _MAMBA | {"position_embedding_type": "rope"}, {}),
    "mamba without experts": ("granitemoehybrid", _MAMBA | _NO_EXPERTS, {}),
    "shared experts": ("granitemoehybrid", _MAMBA | _ATTENDS, {}),
    "dense granite 4": ("dense granite 4", _MAMBA | {"shared_intermediate_size": 64}, {}),
    "lfm2": ("lfm2", {"intermediate_size": 96, "conv_bias": True}, {}),
    "lfm2_moe": ("lfm2_moe", {"routed_scaling_factor": 1.0}, {"expert_gating_func": 2}),
    "qwen3_5_text": ("qwen3_5_text", _DELTA, {}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _DELTA, {}),
}
TYPES = {"attn_q": "Q4_1", "attn_k": "F16", "attn_v": "Q8_0", "ffn_up_exps": "Q5_0"}
TYPES |= {"ffn_gate_exps": "MXFP4"}


def file_of(name, words, types=TYPES, **changes):
    variant, settings, keys = CASES[name]
    model = varied(variant, **{"initializer_range": 0.1} | settings | changes)
    for tensor_name, tensor in model.named_parameters():
        if "gemma4" in model.config.model_type and "q_norm" in tensor_name:
            tensor.data /= 4  # Nothing else scales its scores, so rounding would decide them.
    file = GgufFile(model, words, lambda x: types.get(x.split(".")[-2], "Q4_0"))
    file.keys |= {f"{file.architecture}.{key}": value for key, value in keys.items()}
    if name == "longrope":
        file.add("rope_factors_short.weight", _LONG["short_factor"])
        file.add("rope_factors_long.weight", _LONG["long_factor"])
    return file


def assert_dequantises_as(path, reference):
    ids = tokens(40)
    assert_same(Checkpoint(str(path)).plain_model()(ids).logits, reference(ids).logits)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CASES)
def test_each_family(name, words, path):
    file = file_of(name, words)
    model = assert_runs_as(file.write(path), file.reference)
    floats = [x for x, y in model.named_parameters() if y.ndim == 2 and min(y.shape) > 8]
    assert not floats  # Every matrix but a router keeps its blocks.


def test_value_heads_that_share_a_block(words, path):
    sizes = {"linear_value_head_dim": 128, "linear_num_value_heads": 6}
    file = file_of("qwen3_5_text", words, {"ssm_out": "Q4_K"}, **sizes)
    model = assert_runs_as(file.write(path), file.reference)
    assert model.model.layers[0].linear_attn.out_proj.format == "q4_k"
    assert model.config.linear_num_key_heads == 6
    file_of("qwen3_5_text", words, **sizes).write(path)
    assert Checkpoint(str(path)).config.linear_num_key_heads == 2  # Smaller blocks cost nothing.


def test_halves_of_two_types_are_joined_without_rounding(words, path):
    file = file_of("granitemoehybrid", words, {"ffn_up_shexp": "Q8_0"})
    model = assert_runs_as(file.write(path), file.reference)
    ours, theirs = (x.model.layers[0].shared_mlp.input_linear for x in (model, file.reference))
    assert torch.equal(ours.weight, theirs.weight)


@pytest.mark.parametrize(
    ("name", "fused", "parts", "axis"),
    [
        ("qwen2", "blk.1.attn_qkv", ["attn_q", "attn_k", "attn_v"], 0),
        ("smollm3", "blk.0.attn_qkv", ["attn_q", "attn_k", "attn_v"], 0),
        ("qwen3_5_text", "blk.0.attn_qkv_gate", ["attn_qkv", "attn_gate"], 0),
        ("qwen3_5_text", "blk.0.ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], 0),
        ("qwen3_moe", "blk.0.ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1),
    ],
)
def test_a_fused_tensor(name, fused, parts, axis, words, path):
    file = file_of(name, words, {})
    for last in ("weight", "bias") if name == "qwen2" else ("weight",):
        blocks, kinds = zip(
            *(file.tensors.pop(f"{fused[:6]}{x}.{last}") for x in parts), strict=True
        )
        file.tensors[f"{fused}.{last}"] = np.concatenate(blocks, axis), kinds[0]
    assert_runs_as(file.write(path), file.reference)


def test_a_block_that_drafts_tokens_is_left_out(words, path):
    file = file_of("qwen3_5_text", words)
    file.keys |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    file.keys["qwen35.attention.recurrent_layers"] += [False]
    file.add("blk.2.nextn.enorm.weight", np.ones(64))
    assert_dequantises_as(file.write(path), file.reference)


def test_only_a_layer_that_shares_keys_may_hold_idle_ones(words, path):
    file = file_of("gemma4_text", words)
    file.tensors["blk.2.attn_k.weight"] = file.tensors["blk.0.attn_k.weight"]
    assert_dequantises_as(file.write(path), file.reference)
    file = file_of("gemma 4 mixture", words, num_hidden_layers=4, layer_types=_TWO_GLOBAL)
    file.tensors["blk.3.attn_v.weight"] = file.tensors["blk.3.attn_k.weight"]
    assert "'blk.3.attn_v.weight' is unknown" in refusal(file.write(path))


@pytest.mark.parametrize(
    ("name", "key", "types", "changes"),
    [
        ("gemma3_text", "sliding_window_pattern", ["sliding"] * 5 + ["full"], {}),
        ("qwen3_5_text", "recurrent_layers", ["linear"] * 3 + ["full"], {}),
        ("smollm3", "rope_pattern", ["full"] * 4, {"no_rope_layer_interval": 4}),
    ],
)
def test_a_pattern_that_the_file_leaves_out(name, key, types, changes, words, path):
    types = [f"{x}_attention" for x in types]
    file = file_of(name, words, layer_types=types, num_hidden_layers=len(types), **changes)
    del file.keys[f"{file.architecture}.attention.{key}"]
    assert_dequantises_as(file.write(path), file.reference)


@pytest.mark.parametrize(("name", "depth"), [("gemma2", 46), ("gemma3_text", 62)])
def test_the_largest_gemma_scales_its_scores_by_its_width(name, depth, path):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "layer_types": None}
    file_of(name, None, num_hidden_layers=depth, **sizes).write(path)
    assert Checkpoint(str(path)).config.query_pre_attn_scalar == 32 // 4


def test_mistral3_without_growing_queries(words, path):
    rope = YARN["rope_parameters"] | {"original_max_position_embeddings": 2048}
    file = file_of("mistral", words, rope_parameters=rope)
    file.architecture = "mistral3"
    file.keys = {key.replace("llama.", "mistral3."): value for key, value in file.keys.items()}
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 2048}
    file.keys |= {f"mistral3.rope.scaling.{key}": value for key, value in scaling.items()}
    assert_dequantises_as(file.write(path), file.reference)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("olmo2", "attention.sliding_window", 24),
        ("lfm2", "attention.sliding_window", 24),
        ("lfm2", "attention.head_count_kv", [0, 0]),
        ("lfm2", "attention.head_count_kv", [1, 2]),
        ("lfm2", "attention.head_count_kv", [0, 2, 2]),
        ("lfm2_moe", "expert_gating_func", 1),
        ("qwen3_moe", "expert_weights_scale", 2.5),
        ("qwen3_moe", "expert_used_count", 6),
        ("qwen3_5_text", "nextn_predict_layers", 2),
        ("qwen3_5_text", "ssm.time_step_rank", 5),
        ("phi3", "rope.dimension_count", 32),
        ("ministral3", "attention.temperature_length", 10),
        ("granitemoehybrid", "rope.dimension_count", 8),
        ("granitemoehybrid", "ssm.inner_size", 96),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma4_text", "attention.sliding_window_pattern", [False, True] * 2),
        ("gemma4_text", "attention.shared_kv_layers", 3),
        ("gemma4_text", "feed_forward_length", [64, 128, 128, 128]),
        ("gemma4_text", "rope.dimension_count_swa", 8),
        ("gemma4_text", "rope.scaling.factor", 2.0),
    ],
)
def test_a_key_that_is_not_applied(name, key, value, path):
    file = file_of(name, None)
    file.keys[key := f"{file.architecture}.{key}"] = value
    assert f"the key {key!r}" in refusal(file.write(path))


def test_gemma4_with_other_divisors(path):
    file = file_of("gemma4_text", None)
    file.add("rope_freqs.weight", np.linspace(1, 4, 16))
    assert "'rope_freqs.weight' must hold ones" in refusal(file.write(path))


def test_a_state_that_would_grow(path):
    file = file_of("qwen3_5_text", None)
    file.tensors["blk.0.ssm_a"] = np.ones(6, "f"), Type.F32
    with pytest.raises(FovealError, match="'ssm_a' holds a rate that is not negative"):
        foveal.load(file.write(path))


@pytest.mark.parametrize(
    ("architecture", "mark"),
    [
        ("gptoss", "gptoss.block_count"),
        ("gemma3", "gemma3.rope.local.freq_base"),
        ("gemma4", "v.patch_embd.weight"),
        ("lfm2", "output_norm.weight"),
        ("mistral3", "mistral3.rope.scaling_beta"),
        ("qwen35", "qwen35.ssm.v_head_reordered"),
    ],
)
def test_ollamas_own_files_are_refused_with_a_way_out(architecture, mark, file, path):
    file.architecture = architecture
    if mark.endswith(".weight"):
        file.add(mark, np.ones(64))
    else:
        file.keys[mark] = 1
    message = refusal(file.write(path))
    assert f"Ollama's own kind of {architecture} file (it has {mark!r})" in message
    assert "OWNER/REPOSITORY:QUANT" in message
