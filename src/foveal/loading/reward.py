"""Opens a sequence classifier by its name, as a reward."""

import os
import textwrap
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from foveal.decode.judges import RewardModel
from foveal.errors import FovealError
from foveal.loading.source import Source


def load_reward(name_and_label: str) -> RewardModel:
    """From a folder or a Hugging Face name, which `:LABEL` may follow."""
    name, label = _split(name_and_label)
    try:
        # A model in the Hub's cache opens from there: a stalled network would hang each request.
        location = str(Source.of(name).downloaded_folder() or name)
        loaded: Any = AutoModelForSequenceClassification.from_pretrained(
            location, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception as error:  # The hub, JSON, tokenizers and safetensors share no base.
        detail = textwrap.shorten(str(error), 300) or type(error).__name__
        raise FovealError(f"cannot load the reward model {name}: {detail}") from error
    model, report = loaded
    if report["missing_keys"]:  # transformers would make up a head at random.
        raise FovealError(f"{name} is not a trained sequence classifier, so it gives no reward")
    labels = list(model.config.id2label.values())
    if label not in labels and (label is not None or len(labels) > 1):
        listed = textwrap.shorten(", ".join(labels), 300)
        raise FovealError(f"give the label to steer towards as {name}:LABEL; it has {listed}")
    return RewardModel(model, tokenizer, label=label)


def _split(text: str) -> tuple[str, str | None]:
    drive, rest = os.path.splitdrive(text)
    name, colon, label = rest.rpartition(":")
    is_folder = os.path.isdir(text)  # noqa: PTH112  Path raises for a name that is too long.
    return (drive + name, label) if colon and not is_folder else (text, None)
