"""One decode step's attention on a GPU: the Triton kernels against flash SDPA, in float16.

The keys are a model's own, from the standard library's source. The target is 2x at 128K tokens.
"""

import argparse
import inspect
import os
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from common import GRANITE, race, record_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AutoTokenizer

import foveal


def long_text(characters: int) -> str:
    """Real text with no repeats, which would flatten attention."""
    sources = sorted(Path(inspect.getfile(inspect)).parent.glob("*.py"))
    return "".join(source.read_text("utf-8") for source in sources)[:characters]


def finished(work: Callable[[], object]) -> Callable[[], object]:
    return lambda: (work(), torch.cuda.synchronize())


def graphed(work: Callable[[], object]) -> Callable[[], object]:
    """Without the launches' cost in Python. Capture fails if a step waits for the device."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def measure(model: str, tokens: int, threshold: float) -> None:
    ids = AutoTokenizer.from_pretrained(model)(long_text(8 * tokens), return_tensors="pt").input_ids
    recorded = record_attention(model, ids[:, :tokens].cuda(), torch.bfloat16, queries=1)
    layers = [(q, k, v, foveal.KVIndex(k, v)) for q, k, v in recorded]

    def ours() -> list[torch.Tensor]:
        return [foveal.attention(q, i, threshold=threshold, scale=1.0) for q, _, _, i in layers]

    def flash() -> list[torch.Tensor]:
        return [sdpa(q, k, v, scale=1.0, enable_gqa=True) for q, k, v, _ in layers]

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        pairs = [(a.float(), b.float()) for a, b in zip(ours(), flash(), strict=True)]
        errors = [((a - b).norm(dim=-1) / b.norm(dim=-1)).mean().item() for a, b in pairs]
        print(f"{layers[0][1].shape[2]} tokens; mean relative error {statistics.fmean(errors):.2%}")
        for mode, wrap in (("eager", lambda work: work), ("CUDA graph", graphed)):
            times = race({"flash": finished(wrap(flash)), "ours": finished(wrap(ours))}, 50)
            print(
                f"  {mode:10} flash SDPA {times['flash'] * 1e3:.3f} ms, "
                f"Foveal {times['ours'] * 1e3:.3f} ms: {times['flash'] / times['ours']:.2f}x"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768, 131072])
    parser.add_argument("--threshold", type=float, default=0.01)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    os.environ["FOVEAL_TRITON"] = "1"
    torch.set_grad_enabled(False)
    print(f"{args.model}, all layers in turn; {torch.cuda.get_device_name()}")
    for tokens in args.tokens:
        measure(args.model, tokens, args.threshold)


if __name__ == "__main__":
    main()
