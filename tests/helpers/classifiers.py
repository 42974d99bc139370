"""Tiny random classifiers of four layers and three classes, and inputs for them."""

import torch
from transformers import (
    AutoConfig,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
)

STACK = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
WORDS = STACK | {"vocab_size": 32, "pad_token_id": 0, "max_position_embeddings": 32}
SPECIAL = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1)
TEXT = {
    **dict.fromkeys(["bert", "camembert", "electra", "mpnet", "roberta", "xlm-roberta"], WORDS),
    "distilbert": WORDS | {"hidden_dim": 16},
    "modernbert": WORDS | SPECIAL | {"classifier_pooling": "mean", "local_attention": 4},
    # Its table of positions has 12 rows, as many as a batch.
    "deberta-v2": WORDS
    | {"relative_attention": True, "position_buckets": 6, "pos_att_type": ["p2c", "c2p"]},
}
PATCHES = STACK | {"image_size": (12, 20), "patch_size": 4}
STAGES = {"hidden_sizes": [8, 16], "depths": [2, 2]}
CONVNEXT = STAGES | {"num_stages": 2, "patch_size": 2, "initializer_range": 0.3}
VISION = {
    "vit": PATCHES,
    "deit": PATCHES | {"architectures": ["DeiTForImageClassification"]},
    "beit": PATCHES | {"use_shared_relative_position_bias": True},
    "dinov2": PATCHES | {"image_size": 16},
    "dinov2_with_registers": PATCHES | {"image_size": 16},
    "resnet": STAGES | {"embedding_size": 8},
    "convnext": CONVNEXT,
    "convnextv2": CONVNEXT,
    "mobilenet_v2": {
        "depth_multiplier": 0.1,
        "finegrained_output": False,
        "initializer_range": 0.3,
    },
}


def classifier(family="bert", attention=None, **changes):
    auto = AutoModelForSequenceClassification if family in TEXT else AutoModelForImageClassification
    config = AutoConfig.for_model(family, **{"num_labels": 3} | (TEXT | VISION)[family] | changes)
    return auto.from_config(config, attn_implementation=attention).eval()


def batch(family="bert", size=12):
    """Texts have from 2 to 11 tokens, and are padded on the right."""
    if family in VISION:
        return {"pixel_values": torch.randn(size, 3, 12, 20) + torch.randn(size, 3, 1, 1)}
    mask = torch.arange(11) < torch.randint(2, 12, (size, 1))
    return {"input_ids": torch.randint(2, 32, (size, 11)) * mask, "attention_mask": mask.long()}


def alone(inputs, row):
    """One row, without its padding."""
    if "pixel_values" in inputs:
        return {"pixel_values": inputs["pixel_values"][row, None]}
    return {"input_ids": inputs["input_ids"][row, inputs["attention_mask"][row].bool()][None]}
