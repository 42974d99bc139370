"""What holds a `KVIndex`'s rows and codes, and computes with them. Each back end has its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal.host.layout import ROW_TYPES, Shape
from foveal.host.stats import AttentionStats

DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in ROW_TYPES)


@dataclass(slots=True)
class Lookup:
    """A checked query, [batch, query heads, queries, head_dim], and the keys that it can see."""

    query: Tensor
    length: int
    key_mask: Tensor | None  # Contiguous bool [batch, length].
    softcap: float = 0.0  # These two are for the CPU's kernels alone.
    sinks: Tensor | None = None  # Contiguous float32 [query heads].


class Storage(ABC):
    """Keys and values, [batch, num_kv_heads, tokens, head_dim]. Callers check every argument."""

    device: torch.device

    @abstractmethod
    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None: ...

    @staticmethod
    @abstractmethod
    def default_dtype(given: torch.dtype) -> torch.dtype:
        """The type in which to keep rows that come as `given`."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype: ...

    @property
    @abstractmethod
    def length(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that holds the tokens, without the spare room."""

    @property
    @abstractmethod
    def codes(self) -> Tensor:
        """uint8 [blocks, batch, num_kv_heads, record bytes], valid for the finished blocks.

        Every back end that keeps any lays them out as native/layout.h says, so that a saved cache
        moves between them.
        """

    @abstractmethod
    def reserve(self, length: int, spare: int = 0) -> None:
        """Makes room for `length` tokens that will be written, and for `spare` that may be."""

    @abstractmethod
    def append(self, keys: Tensor, values: Tensor) -> None:
        """Adds tokens and encodes the blocks that they finish. It widens if a number overflows."""

    @abstractmethod
    def extend(self, keys: Tensor, values: Tensor, codes: Tensor) -> None:
        """Adds stored tokens, with the codes of the blocks that lie wholly among them."""

    @abstractmethod
    def truncate(self, length: int) -> None: ...

    @abstractmethod
    def gather(self, start: int, stop: int, part: int) -> Tensor:
        """A copy of some tokens' keys (part 0) or values (1)."""

    @abstractmethod
    def copy(self) -> "Storage": ...

    @abstractmethod
    def select(self, chosen: Tensor, differs: Tensor | None) -> None:
        """Makes the batch these rows.

        differs: if the batch keeps its size, bool [blocks, batch], True for the blocks that change
        """

    @abstractmethod
    def attend(
        self,
        lookup: Lookup,
        threshold: float,
        scale: float,
        exact: Tensor | None,
        stats: AttentionStats | None,
    ) -> Tensor:
        """`foveal.attention`. It marks the keys attended exactly in `exact`, which starts False."""

    @abstractmethod
    def search(self, lookup: Lookup, min_score: float, hits: Tensor) -> None:
        """`KVIndex.search`, into `hits`, which starts False."""
