"""Draws a benchmark's timings."""

from collections.abc import Sequence
from pathlib import Path

from foveal.engine.bench import Timing
from foveal.errors import FovealError


def check_plot(path: Path) -> None:
    """Fails now, and not after a long benchmark, if the plot could not be saved."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise FovealError("--plot needs matplotlib: pip install 'foveal[plot]'") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise FovealError(f"cannot draw {path}: name a .png, .svg or .pdf file")
    if not path.parent.is_dir() or path.is_dir():
        raise FovealError(f"cannot write {path}: name a file in a folder that exists")


def plot(timings: Sequence[Timing], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, fontsize="medium", parse_math=False)
    reading, writing = figure.subplots(1, 2)
    for engine in dict.fromkeys(timing.engine for timing in timings):
        own = [timing for timing in timings if timing.engine == engine]
        tokens = [timing.tokens for timing in own]
        reading.plot(tokens, [t.tokens / t.prefill_seconds for t in own], marker="o", label=engine)
        writing.plot(tokens, [1 / t.decode_seconds for t in own], marker="o")
    for axes, name in ((reading, "Prefill"), (writing, "Decode")):
        axes.set(title=name, xlabel="context, tokens", ylabel="tokens a second")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise FovealError(f"cannot write {path}: {error.strerror}") from error
