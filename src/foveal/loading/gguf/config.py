"""The transformers config of a GGUF, from its metadata."""

from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from foveal.loading.gguf.architectures import Architecture
from foveal.loading.gguf.contents import Contents
from foveal.loading.gguf.metadata import Metadata
from foveal.loading.gguf.sheet import KV_HEADS, Fields, Sheet
from foveal.loading.gguf.support import architecture_of

# llama.cpp changes a model's arithmetic for keys under these. Like it, we ignore the notes that
# publishers add under names of their own.
_UNSUPPORTED_PREFIXES = ("adapter.", "prism.", "xielu.")
# Converters copy LayerNorm's epsilon from any config that has one, though no norm here uses it.
_HARMLESS = ("tensor_data_layout", "rope.scaling.finetuned", "attention.layer_norm_epsilon")
_FIXED = {"attention.causal": True, "pooling_type": 0}  # Other values make an embedding model.


def model_config(contents: Contents) -> PreTrainedConfig:
    """Refuses every key of the architecture that it does not apply."""
    name, architecture = architecture_of(contents)
    for prefix in _UNSUPPORTED_PREFIXES:
        contents.keys(prefix).refuse_unread()
    keys = contents.keys(f"{name}.", architecture.defaults)
    for key, value in {**_FIXED, **architecture.fixed}.items():
        keys.expect(key, value)

    fields = _common_fields(keys, contents, architecture)
    fields |= {field: keys.size(key) for field, key in architecture.sizes.items()}
    fields |= {field: keys.positive(key) for field, key in architecture.scales.items()}
    if keys.get("expert_used_count", int, 0) > keys.get("expert_count", int, 0):
        raise keys.refusal("expert_used_count", "is more than the number of experts")
    biases = [tensor for tensor in contents.tensors if tensor.endswith(".bias")]
    for flag, start in architecture.bias_flags.items():
        fields[flag] = any(f".{start}" in bias for bias in biases)
    fields |= architecture.other_fields(Sheet(keys, contents, fields))
    keys.refuse_unread(*_HARMLESS, *architecture.harmless, *architecture.defaults)
    no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config: PreTrainedConfig = AutoConfig.for_model(architecture.model_type, **fields, **no_tokens)
    return config


def generation_config(contents: Contents) -> GenerationConfig:
    """The sampling that the file recommends, as far as a generation config can express it."""
    keys = contents.keys("general.sampling.")
    fields: dict[str, Any] = {}
    if keys.get("temp", float, 1.0) > 0:
        if "top_k" in keys:
            fields["top_k"] = max(keys.get("top_k", int), 0)  # Any number below 1 turns it off.
        for field, key in {"temperature": "temp", "top_p": "top_p", "min_p": "min_p"}.items():
            if key in keys:
                fields[field] = keys.get(key, float)
                if field != "temperature" and not 0 <= fields[field] <= 1:
                    raise keys.refusal(key, "must be between 0 and 1")
    if fields:
        fields["do_sample"] = True
    if "penalty_repeat" in keys:
        fields["repetition_penalty"] = keys.positive("penalty_repeat")
    if "suppress_tokens" in (vocabulary := contents.keys("tokenizer.ggml.")):
        fields["suppress_tokens"] = list(map(int, vocabulary.numbers("suppress_tokens")))
    return GenerationConfig(**fields)


def _common_fields(keys: Metadata, contents: Contents, architecture: Architecture) -> Fields:
    # A false count must be refused here, before anything is made for each layer.
    num_blocks = keys.size("block_count")
    stored = {name.split(".")[1] for name in contents.tensors if name.startswith("blk.")}
    if num_blocks != len(stored):
        raise keys.refusal("block_count", f"is {num_blocks:,}, but {len(stored)} layers are stored")
    # These last blocks only draft further tokens.
    if not 0 <= (num_drafting := keys.get("nextn_predict_layers", int, 0)) < num_blocks:
        raise keys.refusal("nextn_predict_layers", f"cannot be {num_drafting:,}")

    hidden_size, num_heads = keys.size("embedding_length"), keys.size("attention.head_count")
    if architecture.kv_heads_vary:
        kv_heads = keys.per_layer(KV_HEADS, num_blocks, num_heads)
    else:
        kv_heads = [keys.size(KV_HEADS, num_heads)]
    if not any(kv_heads) or any(num_heads % count for count in kv_heads if count):
        raise keys.refusal(KV_HEADS, f"does not divide the {num_heads} heads")
    head_dim = keys.size("attention.key_length", hidden_size // num_heads)
    for key in ("attention.value_length", "attention.head_dim"):
        keys.expect(key, head_dim)
    if head_dim % 2:
        raise keys.refusal("attention.key_length", "must be even")
    vocab_size = contents.tensor("token_embd.weight").shape[0]
    keys.expect("vocab_size", vocab_size)
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": num_blocks - num_drafting,
        "num_attention_heads": num_heads,
        "num_key_value_heads": max(kv_heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        architecture.epsilon_field: keys.positive("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in contents.tensors,
    }
