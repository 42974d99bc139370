"""Tiny multimodal models around the native families, and a prompt with an image for each."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from helpers.families import varied

IMAGE, FIRST_WORD = 3, 5
_VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "patch_size": 4}
_VIT |= {"num_attention_heads": 2}
_QWEN = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "patch_size": 4}
_QWEN |= {"out_hidden_size": 96, "num_position_embeddings": 16}
_GEMMA4 = {"image_token_id": IMAGE, "video_token_id": 4, "audio_token_id": 1}
_SEES_IMAGES = {"use_bidirectional_attention": "vision"}

# The text model's variant and changes to it, the vision tower's config, and the wrapper's own.
WRAPPERS = {
    "gemma3": (
        ("gemma3_text", {"final_logit_softcapping": 3.0}),  # Which this wrapper does not apply.
        _VIT | {"image_size": 16},
        {"mm_tokens_per_image": 4, "image_token_index": IMAGE},
    ),
    "gemma4": (
        ("gemma4_text", _SEES_IMAGES),
        _VIT
        | {
            "num_key_value_heads": 2,
            "head_dim": 16,
            "pooling_kernel_size": 2,
            "position_embedding_size": 8,
        },
        _GEMMA4,
    ),
    "gemma4_unified": (
        ("gemma4_unified_text", _SEES_IMAGES),
        {
            "patch_size": 4,
            "pooling_kernel_size": 1,
            "mm_embed_dim": 32,
            "mm_posemb_size": 8,
            "output_proj_dims": 32,
        },
        _GEMMA4,
    ),
    "lfm2_vl": (
        ("lfm2", {}),
        _VIT | {"num_patches": 16},
        {"image_token_id": IMAGE, "projector_hidden_size": 32},
    ),
    "mistral3": (
        ("ministral3", {}),
        _VIT | {"image_size": 16, "head_dim": 16},
        {"image_token_index": IMAGE},
    ),
    "qwen3_5": (("qwen3_5_text", {}), _QWEN, {}),
    "qwen3_5_moe": (("qwen3_5_moe_text", {}), _QWEN, {}),
}
# `foveal.load` gives only the text model of the others.
WHOLE = [name for name in WRAPPERS if not name.startswith("qwen")]


def wrapped(name, vocab_size=128, **text_changes):
    (variant, changes), vision, own = WRAPPERS[name]
    if variant == "gemma4_text":
        changes = changes | {"vocab_size_per_layer_input": vocab_size}
    text = varied(variant, vocab_size=vocab_size, **changes | text_changes)
    config = AutoConfig.for_model(name, text_config=text.config, vision_config=dict(vision), **own)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.get_decoder().load_state_dict(text.model.state_dict())
    for path, tensor in model.named_parameters():
        if "language_model" not in path and tensor.ndim == 2:  # Some projections start as zeros.
            tensor.data.normal_(std=0.15)
    return model


def with_image(name):
    """Keywords for `forward` or `generate`: an image of four tokens between words."""
    ids = torch.randint(FIRST_WORD, 128, (1, 40))
    ids[0, 30:34] = IMAGE
    kinds = (ids == IMAGE).long()

    def patches(side):
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]
        pixels = torch.rand(1, side**2, 48)
        return {"pixel_values": pixels, "image_position_ids": places, "mm_token_type_ids": kinds}

    return {"input_ids": ids} | {
        "gemma3": {"pixel_values": torch.randn(1, 3, 16, 16), "token_type_ids": kinds},
        "gemma4": patches(4),
        "gemma4_unified": patches(2),
        "lfm2_vl": {
            "pixel_values": torch.randn(1, 16, 48),
            "spatial_shapes": torch.tensor([[4, 4]]),
            "pixel_attention_mask": torch.ones(1, 16, dtype=torch.long),
        },
        "mistral3": {
            "pixel_values": torch.randn(1, 3, 16, 16),
            "image_sizes": torch.tensor([[16, 16]]),
        },
    }[name]
