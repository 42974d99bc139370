"""How a cache's memory is shared between its layers, and between codes and exact rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from foveal.errors import FovealError
from foveal.host.dtypes import itemsize
from foveal.host.layout import BLOCK, Shape, blocks_for
from foveal.host.native import lib

MIN_PAGES = 2  # One for the unfinished block, and one of slots for picked rows.


class BudgetError(FovealError):
    """The budget cannot hold what must stay in memory."""


@dataclass(frozen=True)
class Budget:
    total: int  # Bytes, for all layers together.
    layers: int
    folder: Path  # For the rows that are in no stored file.
    # The bytes that the layers without an index take for so many tokens.
    others: Callable[[int], int] | None = None

    def needed(self, shape: Shape, dtype: str, blocks: int, pages: int = MIN_PAGES) -> int:
        """The bytes that all layers take, each with a working set of `pages` blocks of rows."""
        heads, page_bytes = shape.batch * shape.num_kv_heads, shape.page_bytes(dtype)
        # A block's codes, and a checksum for each of its rows.
        codes = blocks * (shape.code_bytes + heads * BLOCK * itemsize("int32"))
        layer = codes + lib.Pager.bytes(heads, blocks, pages) + pages * page_bytes
        # One layer at a time copies its codes to grow, or reads one head whole.
        passing = max(codes, blocks * page_bytes // heads)
        return self.layers * layer + passing + (self.others(blocks * BLOCK) if self.others else 0)

    def pages(self, shape: Shape, dtype: str, blocks: int) -> int:
        """The largest working set that fits and that `blocks` can fill, even if below MIN_PAGES."""
        base, one = (self.needed(shape, dtype, blocks, pages) for pages in (0, 1))
        return min((self.total - base) // (one - base), max(blocks, 1) + 1)

    def check(self, shape: Shape, dtype: str, tokens: int) -> None:
        held = "codes, windows and states" if self.others else "codes"
        check_fit(tokens, self.needed(shape, dtype, blocks_for(tokens)), self.total, held)


def check_fit(tokens: int, needed: int, total: int, held: str) -> None:
    if needed > total:
        raise BudgetError(
            f"a cache of {tokens:,} tokens needs at least {math.ceil(needed / 1e6)}MB of memory "
            f"for its {held}, and the budget is {total / 1e6:g}MB; raise it or shorten the text"
        )
