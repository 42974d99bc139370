"""KL from the float32 model, and size, of `int4` and of a GGUF; and the time that rounding takes.

int4 runs in Foveal, which also rounds the products' inputs. The GGUF's weights are dequantised and
run in float32, which favours it. The texts are a programming manual and a licence, two kinds that
int4's own text lacks. Needs the memory of the float32 model.
"""

import argparse
import gc
import time
from collections import Counter
from pathlib import Path

import torch
from common import FOLDER, SMOL, gguf_file
from gguf_export import read_back
from torch import Tensor
from transformers import PreTrainedModel

from foveal.engine.sample import reference_text
from foveal.hf.native.export import export as native_weights
from foveal.host.threads import set_threads
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.prepared.folder import PreparedFolder
from foveal.loading.prepared.manifest import Origin
from foveal.tools.bench.machine import machine
from foveal.tools.check.run import drift

LICENCE = Path(__file__).parent.parent / "LICENSE"


def held_out_ids(checkpoint: Checkpoint, tokens: int) -> list[Tensor]:
    """Four passages, each [1, tokens / 4]."""
    manual, tokenizer = reference_text(), checkpoint.tokenizer()
    texts = [manual[len(manual) * quarter // 4 :] for quarter in (1, 2, 3)]
    texts.append(LICENCE.read_text())
    return [torch.tensor([tokenizer.encode(x[: 4 * tokens])[: tokens // 4]]) for x in texts]


def logits_of(model: PreTrainedModel, passages: list[Tensor]) -> Tensor:
    return torch.cat([model(ids).logits[0] for ids in passages])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rivals", nargs="+", default=["Q4_K_M"], help="such as Q4_0 or Q5_K_M")
    parser.add_argument("--llama-quantize", default="llama-quantize", help="llama.cpp's program")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    set_threads(args.threads)

    checkpoint = Checkpoint(args.model)
    passages = held_out_ids(checkpoint, args.tokens)
    is_kept = PreparedFolder().find_weights(Origin.of(args.model, "int4")) is not None
    start = time.perf_counter()
    model = checkpoint.model("int4", 0)
    seconds = time.perf_counter() - start
    weights = set(native_weights(model)[1].values())
    results = {"int4": (logits_of(model, passages), sum(x.data.nbytes for x in weights))}
    counts: Counter[str] = Counter()
    for weight in weights:
        counts[weight.format] += torch.Size(weight.shape).numel()
    total = counts.total()
    print(f"{args.model}, {sum(ids.numel() for ids in passages)} tokens\n{machine()}")
    print("formats:", ", ".join(f"{name} {n / total:.1%}" for name, n in counts.most_common()))
    if is_kept:
        print("an earlier rounding was reused; to time one, run `foveal cache clear` first")
    else:
        print(f"rounding, for each billion weights: {seconds / total * 1e9:.0f} s", flush=True)
    del model, weights
    gc.collect()

    files = {
        x: gguf_file(args.model, FOLDER, x, args.llama_quantize, args.threads) for x in args.rivals
    }
    model = checkpoint.plain_model()
    expected = logits_of(model, passages)
    for rival, path in files.items():
        size = read_back(path, model)
        results[rival] = logits_of(model, passages), size

    ours = drift(results["int4"][0], expected).mean_kl
    print(f"{'':8}{'MB':>10}{'mean KL':>10}{'p99 KL':>10}{'top-1':>8}{'KL of int4 over it':>20}")
    for name, (logits, size) in results.items():
        found = drift(logits, expected)
        print(
            f"{name:8}{size / 1e6:10.2f}{found.mean_kl:10.4f}{found.p99_kl:10.3f}"
            f"{found.top1_agreement:8.1%}{ours / found.mean_kl:20.2f}"
        )


if __name__ == "__main__":
    main()
