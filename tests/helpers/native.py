"""Native models made from tiny ones, and a record of the passes that C++ runs."""

from dataclasses import replace

import torch

from foveal.cache.paired import PairedSpec
from foveal.hf.native.export import export
from foveal.host.native import lib
from foveal.models.base import Span
from foveal.models.native import NativeModel

from helpers.models import LONGROPE

DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}
LONG_ROPE = {
    "rope_parameters": {**LONGROPE["rope_parameters"], "original_max_position_embeddings": 40}
}


def native(model, threshold=0.0, **options):
    """The `NativeModel` of an enabled model."""
    return NativeModel(
        *export(model), name="tiny", threshold=threshold, fingerprint=lambda: "tiny", **options
    )


def exact_cache(model):
    """With float32 rows from the start. A widened one would still round to float16."""
    return replace(model.cache_spec, layers=list(map(_wide, model.cache_spec.layers))).new_cache()


def _wide(spec):
    if isinstance(spec, PairedSpec):
        return replace(spec, window=_wide(spec.window))
    return replace(spec, dtype="float32") if hasattr(spec, "dtype") else spec


def logits_in_chunks(model, ids, stops, cache=None):
    """The logits of every one of `ids`, a list, fed to a `Model` in spans that end at `stops`."""
    cache = model.new_cache() if cache is None else cache
    chunks = (ids[start:stop] for start, stop in zip([0, *stops], stops, strict=False))
    return torch.cat([torch.from_numpy(model.forward([Span(x, cache, len(x))])) for x in chunks])


def record_native_runs(monkeypatch):
    """A list that gains the number of layers in each run of C++ that has any."""
    runs = []

    class Recorded(lib.ForwardPass):
        done = 0

        def run(self, stop, *args):
            if stop > self.done:
                runs.append(stop - self.done)
            self.done = stop
            return super().run(stop, *args)

    monkeypatch.setattr(lib, "ForwardPass", Recorded)
    return runs
