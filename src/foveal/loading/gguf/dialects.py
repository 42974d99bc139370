"""Knows the files that Ollama converted in its own way, by the marks that Ollama itself looks for.

They lack keys that decide the results, such as RoPE's scaling or the splitting rule, which Ollama
supplies from its code.
"""

from foveal.errors import FovealError
from foveal.loading.gguf.contents import Contents

_TOWERS = ("v.", "a.", "mm.", "model.vision_tower.")  # llama.cpp keeps these in a second file.
_QWEN3_5 = ("mtp.", "{}.vision.", "{}.image_token_id", "{}.ssm.v_head_reordered", "{}.rope.mrope_")
# By architecture: how the names of such keys and tensors start. "{}" stands for the architecture.
_MARKS = {
    "gemma3": (
        *(*_TOWERS, "{}.mm.", "{}.rope.global.", "{}.rope.local."),
        *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
    ),
    "gemma4": _TOWERS,
    "gptoss": ("{}.",),
    "lfm2": ("output_norm.",),
    "mistral3": (*_TOWERS, "{}.rope.scaling.beta_", "{}.rope.scaling.mscale", "{}.rope.scaling_"),
    "qwen35": (*_TOWERS, *_QWEN3_5),
    "qwen35moe": (*_TOWERS, *_QWEN3_5),
}


def refuse_ollamas_dialect(architecture: str, contents: Contents) -> None:
    starts = tuple(mark.format(architecture) for mark in _MARKS.get(architecture, ()))
    marks = [name for name in (*contents.metadata, *contents.tensors) if name.startswith(starts)]
    if architecture == "gemma4" and contents.metadata.get("tokenizer.ggml.model") == "llama":
        marks.append("tokenizer.ggml.model = llama")
    if marks:
        raise FovealError(
            f"it is Ollama's own kind of {architecture} file (it has {marks[0]!r}), and Foveal "
            f"reads llama.cpp's; find the model's GGUF repository on Hugging Face, and give "
            f"OWNER/REPOSITORY:QUANT"
        )
