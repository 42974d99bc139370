"""Models, text and timers for the benchmarks. It imports neither torch nor transformers."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from foveal.documents.document import Document
from foveal.engine.sample import reference_text
from foveal.loading.opened import open_model
from foveal.session.prompt import shortened

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parent.parent / "build" / "benchmarks"
FOVEAL = Path(sys.executable).parent / "foveal"  # This installation's command.


def reference_document(model: str, tokens: int) -> Document:
    """The start of the reference text, `tokens` long for the model's tokenizer."""
    whole = Document("reference.txt", reference_text())
    return shortened(whole, open_model(model, "int8").tokenizer, tokens)[0]


def gguf_file(
    model: str, folder: Path, kind: str = "Q8_0", llama_quantize: str = "", threads: int = 1
) -> Path:
    """The model as a GGUF file for llama.cpp, which is written to `folder` on first use.

    Q8_0 and Q4_0 are the gguf package's plain rounding. Others are llama.cpp's, with no importance.
    """
    path = folder / f"{Path(model).name}-{kind}.gguf"
    if path.exists():
        return path
    from gguf_export import export

    if kind in ("Q8_0", "Q4_0"):
        export(model, path, kind)
        return path
    source, unfinished = path.with_suffix(".f16"), path.with_suffix(".quantized")
    export(model, source, "F16")
    command = [llama_quantize, source, unfinished, kind, str(threads)]
    subprocess.run(command, check=True, capture_output=True)
    source.unlink()
    return unfinished.rename(path)


def drop_from_page_cache(files: Iterable[Path]) -> None:
    """Makes the next read come from the disk, as after a restart."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(rivals: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds of each. They take turns, so that a slow moment falls on all alike."""
    times = [{name: seconds(work) for name, work in rivals.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(row[name] for row in times[1:]) for name in rivals}


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median and the range of the ratios between runs of the same round."""
    each = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(each):.3g} (rounds from {min(each):.3g} to {max(each):.3g})"
