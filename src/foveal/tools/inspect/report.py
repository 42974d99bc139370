"""An inspection's figures. `--json` prints these fields, and the page shows them."""

import math
from dataclasses import dataclass, fields
from statistics import fmean
from typing import Any

from foveal import probe
from foveal.progress import Step
from foveal.tools.inspect.passages import Reply, rounded

ENERGY = 0.9  # The share of the messages' energy for which routes are counted.
PER_HEAD = ("heavy_share", "exact_share", "coded_mass", "sink_mass", "attention_distance")

Row = list[float | None]  # None where there is no such head, or the figure is not finite.


@dataclass(frozen=True)
class Layer:
    reason: str | None  # Why the index does not serve it.
    heavy_share: Row
    exact_share: Row
    coded_mass: Row
    sink_mass: Row
    attention_distance: Row
    outliers: dict[str, float | None]
    outliers_without_first: dict[str, float | None]
    routing: dict[str, Row]
    routing_without_first: dict[str, Row]


@dataclass(frozen=True)
class Report:
    model: str
    weights: str
    threshold: float
    document: str
    part: str | None  # Which part of it was read, unless all.
    characters: int
    tokens: int
    samples: int
    means: dict[str, float | None]  # Of each figure in `PER_HEAD`, over all heads.
    layers: list[Layer]
    answer: Reply | None


def measure(trace: probe.Trace, reasons: list[str | None]) -> list[Layer]:
    figures = {name: getattr(probe, name)(trace) for name in PER_HEAD}
    groups: dict[str, Any] = {}
    with Step("Measuring outliers and routes", 2) as step:
        for suffix, first in (("", True), ("_without_first", False)):
            groups[f"outliers{suffix}"] = probe.outliers(trace, first_token=first)
            groups[f"routing{suffix}"] = probe.routing_redundancy(trace, first_token=first)
            step.advance()

    def layer(number: int) -> Layer:
        values = {name: _plain(table[number].tolist()) for name, table in figures.items()}
        for name, group in groups.items():
            parts = (field.name for field in fields(group))
            values[name] = {part: _plain(getattr(group, part)[number].tolist()) for part in parts}
        return Layer(reasons[number], **values)

    return [layer(number) for number in range(len(reasons))]


def mean(layers: list[Layer], name: str) -> float | None:
    values = [x for layer in layers for x in getattr(layer, name) if x is not None]
    return rounded(fmean(values)) if values else None


def routes_needed(curve: Row) -> int | None:
    enough = (routes for routes, x in enumerate(curve, 1) if x is not None and x >= ENERGY)
    return next(enough, None)


def shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _plain(value: Any) -> Any:
    """For JSON, which has no NaN."""
    if isinstance(value, list):
        return [_plain(x) for x in value]
    if isinstance(value, int):  # A place, or -1 for none.
        return value if value >= 0 else None
    return rounded(value) if math.isfinite(value) else None
