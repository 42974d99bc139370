"""Markdown tables and a plot from the rows that peer_race.py wrote.

A speed is the median of its rounds, and a peer's is that of its best settings. Ratios stay within
one run: where several have timed the same case, the last counts.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

FOVEAL, DENSE = "Foveal", "threshold=0"
FIGURES = {"prefill": ("Prefill", "integer peak"), "decode": ("Decoding", "bandwidth")}


@dataclass(frozen=True)
class Row:
    """One entrant at one depth, in one round."""

    run: str
    machine: str
    model: str
    depth: int
    engine: str
    weights: str
    settings: str
    prefill: float  # These two are in tokens a second.
    decode: float
    operations: float  # For each token of prefill, in the layers' matrices.
    bytes_read: float | None  # For each decoded token. Only Foveal counts them.
    peak: float  # The machine's ceilings just afterwards, in operations and bytes a second.
    bandwidth: float

    def __str__(self) -> str:
        entrant = f"{self.engine} {self.weights} {self.settings}".strip()
        speeds = f"prefill {self.prefill:7,.1f}, decoding {self.decode:5.1f}"
        return f"{self.model} at {self.depth:,}: {speeds}, {entrant}"


def append_row(path: Path, row: Row) -> None:
    with path.open("a") as file:
        print(json.dumps(asdict(row)), file=file)


def read_rows(path: Path) -> list[Row]:
    return [Row(**json.loads(line)) for line in path.read_text().splitlines()]


@dataclass(frozen=True)
class Case:
    """Foveal with one model, format and depth, and the rows that it is compared with."""

    ours: list[Row]
    dense: list[Row]
    rivals: list[Row]

    def best(self, figure: str) -> dict[str, tuple[float, str]]:
        """Each peer's speed and settings."""
        rounds = defaultdict(list)
        for row in self.rivals:
            rounds[row.engine, row.settings].append(row)
        ranked = sorted((speed(rows, figure), *entrant) for entrant, rows in rounds.items())
        return {engine: (rate, settings) for rate, engine, settings in ranked}

    def share(self, figure: str) -> float:
        """Of the highest ceiling in any round."""
        row = self.ours[0]
        if figure == "prefill":
            return speed(self.ours, figure) * row.operations / max(r.peak for r in self.ours)
        return speed(self.ours, figure) * row.bytes_read / max(r.bandwidth for r in self.ours)


def speed(rows: Sequence[Row], figure: str) -> float:
    return median(getattr(row, figure) for row in rows)


def cases(rows: Sequence[Row]) -> dict[tuple[str, str, int], Case]:
    """By model, Foveal's weights and depth."""
    runs = {(r.model, r.weights, r.depth): r.run for r in rows if r.engine == FOVEAL}
    models = [model for model, _, _ in runs]
    found = {}
    for model, weights, depth in sorted(runs, key=lambda key: (models.index(key[0]), key)):
        place = runs[model, weights, depth], model, depth
        here = [row for row in rows if (row.run, row.model, row.depth) == place]
        here = [row for row in here if rival_kind(row.weights) == rival_kind(weights)]
        own = [row for row in here if (row.engine, row.weights) == (FOVEAL, weights)]
        found[model, weights, depth] = Case(
            ours=[row for row in own if row.settings != DENSE],
            dense=[row for row in own if row.settings == DENSE],
            rivals=[row for row in here if row.engine != FOVEAL],
        )
    return found


def rival_kind(weights: str) -> str:
    """The GGUF type of the class in which a format races."""
    return "Q4_K_M" if weights in ("int4", "Q4_K_M") else "Q8_0"


def tables(rows: Sequence[Row]) -> str:
    peers = list(dict.fromkeys(row.engine for row in rows if row.engine != FOVEAL))
    parts = [
        "; ".join(dict.fromkeys(row.machine for row in rows)),
        f"Bandwidth: {_range(row.bandwidth for row in rows)} GB/s. "
        f"Integer peak: {_range(row.peak for row in rows)} billion operations a second.",
    ]
    winners = [["Best settings", "Weights", "Depth", "Figure", *peers]]
    for figure, (title, ceiling) in FIGURES.items():
        head = [f"{title}, tokens a second", "Weights", "Depth", FOVEAL, "At threshold 0", *peers]
        lines = [[*head, "Over the best peer", "The same at threshold 0", f"Share of {ceiling}"]]
        for (model, weights, depth), case in cases(rows).items():
            best, label = case.best(figure), [model, f"`{weights}`", f"{depth:,}"]
            ours = [speed(own, figure) if own else None for own in (case.ours, case.dense)]
            theirs = [best[peer][0] if peer in best else None for peer in peers]
            fastest = max(filter(None, theirs), default=None)
            ratios = [
                f"{rate / fastest:.2f}\N{MULTIPLICATION SIGN}" if rate and fastest else ""
                for rate in ours
            ]
            speeds = ["" if rate is None else _rounded(rate) for rate in ours + theirs]
            lines.append([*label, *speeds, *ratios, f"{case.share(figure):.0%}"])
            settings = [best[peer][1] or "its defaults" if peer in best else "" for peer in peers]
            winners.append([*label, title, *settings])
        parts.append(_markdown(lines))
    return "\n\n".join([*parts, _markdown(winners)] if peers else parts)


def plot(rows: Sequence[Row], path: Path) -> None:
    """A column for each model and format; prefill above, and decoding below."""
    from matplotlib.figure import Figure

    columns: dict[str, dict[int, Case]] = defaultdict(dict)
    for (model, weights, depth), case in cases(rows).items():
        columns[f"{model}, {weights}"][depth] = case
    names = [FOVEAL, f"{FOVEAL} at threshold 0", *sorted({r.engine for r in rows} - {FOVEAL})]
    page = Figure(figsize=(max(8, 3.6 * len(columns)), 6.5), layout="constrained")
    page.suptitle(rows[-1].machine, fontsize="medium")
    grid, bars = page.subplots(2, len(columns), squeeze=False), {}
    for panels, figure in zip(grid, FIGURES, strict=True):
        panels[0].set_ylabel(f"{FIGURES[figure][0]}, tokens a second")
        for axes, (title, by_depth) in zip(panels, columns.items(), strict=True):
            for place, case in enumerate(by_depth.values()):
                own = zip(names, (case.ours, case.dense), strict=False)
                rates = {name: speed(found, figure) for name, found in own if found}
                rates |= {peer: rate for peer, (rate, _) in sorted(case.best(figure).items())}
                for number, (name, rate) in enumerate(rates.items()):
                    width = 0.85 / len(names)
                    at = place + (number - (len(rates) - 1) / 2) * width
                    bars[name] = axes.bar(at, rate, width, color=f"C{names.index(name)}")
            axes.set_xticks(range(len(by_depth)), [f"{depth:,} tokens" for depth in by_depth])
            axes.set_title(title, fontsize="medium", parse_math=False)
    page.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    page.savefig(path, dpi=110)


def _rounded(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 100 else 1}f}"


def _range(values: Iterable[float]) -> str:
    billions = sorted(value / 1e9 for value in values)
    return f"{billions[0]:,.0f} to {billions[-1]:,.0f}"


def _markdown(lines: Sequence[Sequence[str]]) -> str:
    """Leaves out the columns that are empty."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    head, *body = (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--plot", type=Path, help="a .png, .svg or .pdf file")
    args = parser.parse_args()
    rows = read_rows(args.file)
    print(tables(rows))
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
