"""KL of GGUF files in Foveal from their own weights, dequantised and run by transformers.

Attention is exact, so this shows what rounding the products' inputs and the cache costs. The texts
are those of int4_fidelity.py. Needs the memory of the float32 model.
"""

import argparse
import gc
from pathlib import Path

import torch
from int4_fidelity import held_out_ids, logits_of

from foveal.host.threads import set_threads
from foveal.loading.checkpoint import Checkpoint
from foveal.settings import DEFAULT_WEIGHTS
from foveal.tools.bench.machine import machine
from foveal.tools.check.run import drift


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="GGUF files of one model")
    parser.add_argument("--original", help="that model, to add what its quantisation cost")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    set_threads(args.threads)

    passages = held_out_ids(Checkpoint(args.files[0]), args.tokens)
    print(f"{sum(ids.numel() for ids in passages)} tokens\n{machine()}")
    heading, original = f"{'mean KL':>10}{'p99 KL':>10}{'top-1':>8}", None
    if args.original:
        original = logits_of(Checkpoint(args.original).plain_model(), passages)
        heading += "  KL of the file from the original"
    width = max(len(Path(file).name) for file in args.files)
    print(" " * width + heading)
    for file in args.files:
        checkpoint = Checkpoint(file)
        gc.collect()  # Modules refer to each other, so only this frees the last model.
        expected = logits_of(checkpoint.plain_model(), passages)
        gc.collect()
        found = drift(logits_of(checkpoint.model(DEFAULT_WEIGHTS, threshold=0), passages), expected)
        cost = "" if original is None else f"{drift(expected, original).mean_kl:34.5f}"
        print(
            f"{Path(file).name:{width}}{found.mean_kl:10.5f}{found.p99_kl:10.4f}"
            f"{found.top1_agreement:8.1%}{cost}",
            flush=True,
        )


if __name__ == "__main__":
    main()
