"""Writes GGUF files of random weights at real models' shapes, through llama.cpp's own converter.

The larger models keep only their first layers, and the largest mixtures only some of their experts:
a token reads as many bytes of a layer either way.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import FOLDER

_FULL, _LINEAR, _SLIDING = "full_attention", "linear_attention", "sliding_attention"


def _sizes(hidden: int, mlp: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (hidden, mlp, heads, kv_heads), strict=True)) | others


def _layers(count: int, usual: str, *full: int) -> dict[str, Any]:
    types = [_FULL if layer in full else usual for layer in range(count)]
    return {"num_hidden_layers": count, "layer_types": types}


_TIED = {"tie_word_embeddings": True}
_GRANITE = _TIED | {"vocab_size": 100352, "mamba_n_heads": 48, "mamba_d_state": 128}

# By model: its type, and where its config differs from transformers' defaults.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        _sizes(1024, 3584, 8, 2, num_hidden_layers=24, linear_num_value_heads=16, **_TIED),
    ),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", {"num_hidden_layers": 8, "num_experts": 16}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        {"num_hidden_layers": 8, "num_experts": 16, "head_dim": 128, "norm_topk_prob": True},
    ),
    "gemma-3-1b": ("gemma3_text", _sizes(1152, 6912, 4, 1, sliding_window=512)),
    "gemma-4-E2B": (
        "gemma4_text",
        _sizes(1536, 6144, 8, 1, num_kv_shared_layers=5, use_double_wide_mlp=True)
        | _layers(10, _SLIDING, 4, 9)
        | {"final_logit_softcapping": 30.0},
    ),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 4, "num_local_experts": 6}),
    "LFM2-1.2B": ("lfm2", _sizes(2048, 12288, 32, 8) | _layers(16, "conv", 2, 5, 8, 10, 12, 14)),
    "LFM2-8B-A1B": ("lfm2_moe", _layers(8, "conv", 2, 6) | {"num_experts": 8}),
    "granite-4.0-h-350m": (
        "granitemoehybrid",
        _sizes(768, 2048, 12, 4, shared_intermediate_size=2048, **_GRANITE)
        | _layers(32, _LINEAR, 10, 13, 17, 27)
        | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "granite-4.0-h-tiny": (
        "granitemoehybrid",
        _sizes(1536, 512, 12, 4, num_local_experts=16, num_experts_per_tok=6, **_GRANITE)
        | _layers(10, _LINEAR, 5),
    ),
    "Phi-3-mini": ("phi3", {"num_hidden_layers": 6}),
    "Ministral-3-3B": ("ministral3", _sizes(3072, 9216, 32, 8, num_hidden_layers=6, **_TIED)),
}


def save_random(name: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, changes = SHAPES[name]
    with torch.device("meta"):
        config = AutoConfig.for_model(model_type, **changes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    noise = (0.02 * torch.randn(1_000_003)).bfloat16()  # Repeating it is quicker than drawing more.
    for tensor in model.state_dict().values():
        for part in tensor.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (tensor.ndim == 1))
    model.save_pretrained(folder)

    # The converter reads the publishers' words, of which transformers saves some otherwise.
    saved = json.loads((folder / "config.json").read_text())
    if model_type == "granitemoehybrid":
        saved["layer_types"] = ["attention" if x == _FULL else "mamba" for x in config.layer_types]
    if model_type == "lfm2":
        saved["block_ff_dim"] = config.intermediate_size
    (folder / "config.json").write_text(json.dumps(saved))
    # Gemma's converter cuts the embedding to the length of this list.
    vocabulary = {"model": {"vocab": [0] * config.vocab_size}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))


def convert(source: Path, folder: Path, out: Path) -> None:
    """To Q8_0, with no vocabulary. The converter needs its own release of the `gguf` package."""
    sys.path[:0] = [str(source / "gguf-py"), str(source)]
    import gguf
    from conversion import get_model_class

    config = json.loads((folder / "config.json").read_text())
    base = get_model_class(config["architectures"][0])

    def set_vocab(self: Any) -> None:
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(config["vocab_size"])

    # Without Qwen3.5's drafting block or its merged projections, which older builds cannot load.
    changes = {"model_arch": base.model_arch, "no_mtp": True, "_SHARED_INPUT_MERGES": ()}
    model = type(base.__name__, (base,), changes)(folder, gguf.LlamaFileType.MOSTLY_Q8_0, out)
    model = getattr(model, "impl", model)
    model.set_vocab = set_vocab.__get__(model)
    model.write()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--convert", nargs=2, type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.convert:
        return convert(args.source, *args.convert)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in args.models:
        out = FOLDER / f"random-{name}-Q8_0.gguf"
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            save_random(name, Path(folder))
            subprocess.run(
                [sys.executable, __file__, args.source, "--convert", folder, out], check=True
            )
        print(out, flush=True)


if __name__ == "__main__":
    main()
