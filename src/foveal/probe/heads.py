"""Where each head's attention goes. Every function returns float32 [layers, heads].

Weights are the true softmax over the stored keys, for the trace's sampled queries. A layer without
softmax attention has NaN. `threshold` is by default the model's, or 0.01 for a plain model.
"""

from collections import defaultdict

import torch
from torch import Tensor

from foveal.ops.attend import attend
from foveal.ops.index import KVIndex
from foveal.probe.layer_trace import LayerTrace, Rows
from foveal.probe.trace import Trace, check_trace


def heavy_share(trace: Trace, *, threshold: float | None = None) -> Tensor:
    """The share of visible keys that matter: those whose weight is at least `threshold`."""
    return _figure(trace, "heavy", threshold)


def exact_share(trace: Trace, *, threshold: float | None = None) -> Tensor:
    """The share of visible keys that the index attends exactly; 1 in a layer it cannot serve."""
    return _figure(trace, "exact", threshold)


def coded_mass(trace: Trace, *, threshold: float | None = None) -> Tensor:
    """The mean weight on all the keys that the index leaves to their 4-bit codes."""
    return _figure(trace, "coded", threshold)


def sink_mass(trace: Trace) -> Tensor:
    """The mean weight on the first token, and on the head's learned sink if it has one."""
    return _figure(trace, "sink", None)


def attention_distance(trace: Trace) -> Tensor:
    """How many tokens back the weight lies on average, leaving out the sink."""
    return _figure(trace, "distance", None)


@torch.no_grad()
def _figure(trace: Trace, name: str, threshold: float | None) -> Tensor:
    check_trace(trace)
    key = __name__, trace._threshold_or(threshold)
    if key not in trace._results:
        trace._results[key] = {
            layer.number: _measure(layer, key[1], trace._reasons[layer.number] is None)
            for layer in trace._attending()
        }
    return trace._table({number: row[name] for number, row in trace._results[key].items()})


def _measure(layer: LayerTrace, threshold: float, served: bool) -> dict[str, Tensor]:
    keys, values = layer.memory()
    rows, index = layer.sample, None
    if served and not rows.first.any():  # A call with a mask of its own does not use the index.
        # Equal rows give equal codes, so this picks what the model's own index does.
        stored = keys.dtype if layer.is_indexed else None
        index = KVIndex(keys[None], values[None], cache_dtype=stored)
    sums: dict[str, Tensor] = defaultdict(lambda: rows.query.new_zeros(rows.query.shape[1]))
    for part, weights in layer.tiles(rows, keys.float(), layer.sinks):
        tile = rows[part]
        back = tile.positions[:, None] - torch.arange(weights.shape[2], device=keys.device)
        visible = (back >= 0) & (back <= (tile.positions - tile.first)[:, None])
        exact = visible if index is None else _picks(index, tile, threshold, layer)
        heavy = weights >= threshold if threshold else visible
        for name, chosen in (("heavy", heavy), ("exact", exact)):
            sums[name] += torch.stack([x.count_nonzero() for x in chosen.expand_as(weights)])
        if index is not None:
            sums["coded"] += weights.masked_fill(exact, 0).sum((1, 2))
        sums["sink"] += weights[:, :, 0].sum(1)
        if layer.sinks is not None:
            sums["sink"] += (1 - weights.sum(2)).sum(1)
        weights[:, :, 0] = 0
        sums["rest"] += weights.sum((1, 2))
        sums["back"] += weights.flatten(1) @ back.flatten().float()
    seen = (rows.positions + 1 - rows.first).sum()
    return {
        "heavy": sums["heavy"] / seen,
        "exact": sums["exact"] / seen,
        "coded": sums["coded"] / len(rows),
        "sink": sums["sink"] / len(rows),
        "distance": sums["back"] / sums["rest"],
    }


def _picks(index: KVIndex, rows: Rows, threshold: float, layer: LayerTrace) -> Tensor:
    """Which keys the kernel attends exactly: bool [heads, rows, keys]. It truncates `index`."""
    lengths = (rows.positions + 1).tolist()
    exact = rows.query.new_zeros(rows.query.shape[1], len(rows), lengths[-1], dtype=torch.bool)
    for row in reversed(range(len(rows))):
        index.truncate(lengths[row])
        query = rows.query[row][None, :, None]
        _, picked = attend(
            query,
            index,
            threshold,
            layer.scale,
            None,
            softcap=layer.softcap,
            sinks=layer.sinks,
            audit=True,
        )
        assert picked is not None
        exact[:, row, : lengths[row]] = picked[0, :, 0]
    return exact
