"""`capture` and its `Trace`, the record of a model's passes that the probes compute from."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from foveal.errors import FovealError
from foveal.hf.hooks import capture as hf
from foveal.hf.hooks.calls import Call
from foveal.hf.hooks.replica import replica
from foveal.hf.state import decoder_of, state_of
from foveal.hf.survey import survey, why_unseen
from foveal.ops.checks import check_count
from foveal.probe.layer_trace import LayerTrace
from foveal.settings import DEFAULT_THRESHOLD, check_threshold

SAMPLES = 256


class Trace:
    """What `capture` keeps: a sample of the queries, and a few sums for each token.

    It refers to the cache's keys and values, and so keeps them alive.
    """

    def __init__(self, model: nn.Module, samples: int, answer_from: int | None) -> None:
        decoder = decoder_of(model)
        state = state_of(decoder)
        self._threshold = DEFAULT_THRESHOLD if state is None else state.threshold
        self._reasons = survey(replica(decoder)).reasons if state is None else state.reasons
        if reason := why_unseen(self._reasons):
            raise FovealError(
                f"the attention of {type(decoder).__name__} cannot be probed: {reason}"
            )
        self._samples, self._answer_from = samples, answer_from
        self._layers: dict[int, LayerTrace] = {}
        # For each layer, a [tokens, 7] from each call: the largest absolute value, its channel, and
        # the sums of the powers 0 to 4.
        self._moments: list[list[Tensor]] = [[] for _ in self._reasons]
        self._start = 0
        self._results: dict[Any, Any] = {}  # Several figures come from one pass over the sample.

    @property
    def tokens(self) -> int:
        """The text's length so far, with any tokens that were cached before the capture."""
        return max((layer.stop for layer in self._layers.values()), default=0)

    @property
    def positions(self) -> Tensor:
        """The positions of the sampled queries."""
        return self._attending()[0].sample.positions.cpu()

    def _attending(self) -> list[LayerTrace]:
        """The traces of the layers that have softmax attention."""
        if not self._layers:
            raise FovealError(
                "the trace holds no attention: call the model inside the capture, in its thread"
            )
        if len({layer.stop for layer in self._layers.values()}) > 1:
            raise FovealError("a captured call was interrupted between layers; capture it again")
        return list(self._layers.values())

    def _threshold_or(self, threshold: float | None) -> float:
        threshold = self._threshold if threshold is None else threshold
        check_threshold(threshold)
        return float(threshold)

    def _table(self, rows: dict[int, Tensor]) -> Tensor:
        """[layers, heads] from each layer's row, with NaN where there is no such head."""
        size = len(self._reasons), max(map(len, rows.values()))
        table = torch.full(size, math.nan, dtype=torch.float32, device="cpu")
        for number, row in rows.items():
            table[number, : len(row)] = row
        return table

    @torch.no_grad()
    def _add_attention(self, call: Call) -> None:
        self._results.clear()
        layer = self._layers.get(call.layer)
        if layer is None:
            # Each token of the answer is predicted by the query of the token before it.
            keep_from = math.inf if self._answer_from is None else self._answer_from - 1
            layer, self._start = LayerTrace(call, self._samples, keep_from), call.start
        layer.add(call)
        self._layers[call.layer] = layer

    @torch.no_grad()
    def _add_output(self, layer: int, hidden: Tensor) -> None:
        if hidden.ndim != 3:  # Several residual streams.
            return
        x = hidden[0].float()
        square, (largest, channel) = x * x, x.abs().max(1)
        powers = [x.sum(1), square.sum(1), *(torch.linalg.vecdot(square, y) for y in (x, square))]
        columns = [largest, channel.float(), torch.full_like(largest, x.shape[1]), *powers]
        self._moments[layer].append(torch.stack(columns, 1))


@contextmanager
def capture(
    model: nn.Module, *, samples: int = SAMPLES, answer_from: int | None = None
) -> Iterator[Trace]:
    """Traces a causal LM's calls on one text, `generate` among them. Logits stay bit for bit.

    The model may be plain, enabled or from `foveal.load`. Memory is linear in the text's length.
    Calls from other threads are left out.

    samples: how many queries to keep, spread over the text; the figures are means over them
    answer_from: the prompt's length. `sources` needs it, to keep each later token's query.
    """
    check_count("samples", samples, 1)
    if answer_from is not None:
        check_count("answer_from", answer_from, 1)
    trace = Trace(model, samples, answer_from)
    with hf.capture(model, trace._add_attention, trace._add_output):
        yield trace


def check_trace(trace: Trace) -> None:
    if not isinstance(trace, Trace):
        raise TypeError(f"expected the trace from probe.capture(model), not {type(trace).__name__}")
