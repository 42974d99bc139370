"""The CPU's back end: a `HostIndex` and the C++ kernels, for tensors."""

import copy

import torch
from torch import Tensor

from foveal.host.budget import Budget
from foveal.host.index import HostIndex
from foveal.host.layout import ROW_TYPES, Shape, blocks_for
from foveal.host.pages import MemoryPages
from foveal.host.stats import AttentionStats
from foveal.ops.arrays import dtype_name, to_array, to_tensor
from foveal.ops.native import address, as_rows, lib, view
from foveal.ops.storage import DTYPES, Lookup, Storage


class CpuStorage(Storage):
    def __init__(
        self, shape: Shape, dtype: torch.dtype, device: torch.device, budget: Budget | None = None
    ) -> None:
        self.device = device
        self.host = HostIndex(shape, dtype_name(dtype), budget)

    @staticmethod
    def default_dtype(given: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if given == torch.bfloat16 else torch.float16

    @property
    def name(self) -> str:
        return "file" if self.host.paged else "cpu"

    @property
    def shape(self) -> Shape:
        return self.host.pages.shape

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[ROW_TYPES.index(self.host.dtype)]

    @property
    def length(self) -> int:
        return self.host.length

    @property
    def nbytes(self) -> int:
        return self.host.nbytes

    @property
    def codes(self) -> Tensor:
        return to_tensor(self.host.pages.codes)

    def reserve(self, length: int, spare: int = 0) -> None:
        self.host.reserve(length, spare)

    def append(self, keys: Tensor, values: Tensor) -> None:
        keys, values = as_rows(keys), as_rows(values)
        self.host.append_views(view(keys), view(values))

    def extend(self, keys: Tensor, values: Tensor, codes: Tensor) -> None:
        self.host.extend(to_array(keys), to_array(values), to_array(codes.contiguous()))

    def truncate(self, length: int) -> None:
        self.host.truncate(length)

    def gather(self, start: int, stop: int, part: int) -> Tensor:
        return to_tensor(self.host.pages.gather(start, stop, part))

    def copy(self) -> Storage:
        other = copy.copy(self)
        other.host = self.host.copy()
        return other

    def select(self, chosen: Tensor, differs: Tensor | None) -> None:
        if differs is None:
            self.host.select(chosen.numpy())
        else:
            self.host.pages.reorder(chosen.numpy(), differs.numpy())

    def attend(
        self,
        lookup: Lookup,
        threshold: float,
        scale: float,
        exact: Tensor | None,
        stats: AttentionStats | None,
    ) -> Tensor:
        rows = as_rows(lookup.query)
        out = torch.empty_like(rows)  # Keeps the query's layout, which spares models a transpose.
        if out.stride(-1) != 1:
            out = rows.new_empty(rows.shape)
        keys = self.host.handle, lookup.length, address(lookup.key_mask)
        rules = lookup.softcap, address(lookup.sinks)
        counts = lib.attention(
            *keys, view(rows), scale, threshold, view(out), address(exact), *rules
        )
        if stats is not None:
            stats.add(*counts)
        return out if rows is lookup.query else out.to(lookup.query.dtype)

    def search(self, lookup: Lookup, min_score: float, hits: Tensor) -> None:
        pages = self.host.pages
        if self.host.paged:  # The search kernel reads rows only from memory.
            pages = MemoryPages(self.shape, self.host.dtype, blocks_for(lookup.length))
            self.host.pages.copy_to(pages, lookup.length)
        rows, mask = as_rows(lookup.query), address(lookup.key_mask)
        lib.search(pages.handle, lookup.length, mask, view(rows), min_score, address(hits))
