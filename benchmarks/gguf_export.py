"""Writes Llama, Granite or SmolLM3 as a GGUF with no vocabulary, for llama.cpp; and reads one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from foveal.loading.weights import load_plain

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
}


def interleave(weight: Tensor, head_dim: int) -> Tensor:
    """llama.cpp rotates neighbouring channels, where transformers rotates a head's two halves."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2)


def tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Views of the weights, by their GGUF names. Queries and keys have their rows in three axes."""
    yield "token_embd", model.model.embed_tokens.weight
    yield "output_norm", model.model.norm.weight
    if not model.config.tie_word_embeddings:
        yield "output", model.lm_head.weight
    for number, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        own = {
            "attn_norm": layer.input_layernorm.weight,
            "attn_q": interleave(attention.q_proj.weight, attention.head_dim),
            "attn_k": interleave(attention.k_proj.weight, attention.head_dim),
            "attn_v": attention.v_proj.weight,
            "attn_output": attention.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
        }
        if mixture := getattr(layer, "block_sparse_moe", None):
            own["ffn_gate_inp"] = mixture.router.weight
            own["ffn_gate_exps"], own["ffn_up_exps"] = mixture.experts.gate_up_proj.chunk(2, 1)
            own["ffn_down_exps"] = mixture.experts.down_proj
        else:
            for part in ("gate", "up", "down"):
                own[f"ffn_{part}"] = getattr(layer.mlp, f"{part}_proj").weight
        yield from ((f"blk.{number}.{name}", weight) for name, weight in own.items())


def export(name: str, path: Path, matrices: str = "Q8_0") -> None:
    """matrices: a type that the gguf package writes. With Q4_0 the head is Q8_0."""
    model = load_plain(name, "auto")
    config = model.config
    settings = {
        "context_length": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "tokenizer_model": "none",
    }
    if config.model_type == "granitemoe":
        settings |= {
            "expert_count": config.num_local_experts,
            "expert_used_count": config.num_experts_per_tok,
        }
    if config.model_type.startswith("granite"):
        settings |= {
            "attention_scale": config.attention_multiplier,
            "embedding_scale": config.embedding_multiplier,
            "residual_scale": config.residual_multiplier,
            "logit_scale": config.logits_scaling,
        }
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]])
    for key, value in settings.items():
        getattr(writer, f"add_{key}")(value)
    head = "token_embd" if config.tie_word_embeddings else "output"
    for key, weight in tensors(model):
        kind = gguf.GGMLQuantizationType[matrices]
        if weight.ndim == 1 or key.endswith("gate_inp"):
            kind = gguf.GGMLQuantizationType.F32
        elif key == head and matrices == "Q4_0":
            kind = gguf.GGMLQuantizationType.Q8_0
        rows = weight.flatten(0, 2) if weight.ndim == 4 else weight
        data = gguf.quantize(rows.float().contiguous().numpy(), kind)
        writer.add_tensor(f"{key}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(path)


def read_back(path: Path, model: Any) -> int:
    """Overwrites the model's weights with the file's, dequantised. Returns their bytes there."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for key, weight in tensors(model):
        tensor = stored[f"{key}.weight"]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        weight.copy_(torch.tensor(values).view(weight.shape))
    return sum(int(tensor.n_bytes) for tensor in stored.values())
