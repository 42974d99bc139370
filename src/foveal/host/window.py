"""The keys and values of a sliding window, in pages that are freed as it moves on."""

from collections.abc import Collection

import numpy as np

from foveal.host.dtypes import Array, as_float32, numpy_dtype, widened
from foveal.host.layout import BLOCK, ROW_TYPES, Shape, blocks_for
from foveal.host.memory import address, allocate
from foveal.host.native import lib
from foveal.host.pages import view_of


class HostWindow:
    """Rows of the last `window` tokens, [batch, num_kv_heads, tokens, head_dim].

    It is used as a `HostIndex` is: `reserve`, append through `handle`, and set `length`. Rows are
    never moved, so keeping an earlier length reachable only keeps its pages from being freed.
    Those of the `first_tokens` are never freed.
    """

    def __init__(
        self, shape: Shape, window: int, dtype: str = "float16", first_tokens: int = 0
    ) -> None:
        self.shape, self.window, self.dtype, self.first_tokens = shape, window, dtype, first_tokens
        self.length = 0
        self.kept: Collection[int] = ()  # Earlier lengths that must stay reachable.
        self._pages: dict[int, Array] = {}  # By block.
        # The tokens whose rows are held: those from `_first` to `length`, and those in `_earlier`.
        self._first = 0
        self._earlier: list[range] = []
        self._table = np.zeros(0, np.int64)
        self._renew_handle(1)

    @property
    def capacity(self) -> int:
        """The length that it can reach without another `reserve`."""
        block = self.length // BLOCK
        while block in self._pages:
            block += 1
        return block * BLOCK

    @property
    def nbytes(self) -> int:
        return len(self._pages) * self.shape.page_bytes(self.dtype)

    def needed_at(self, length: int) -> range:
        """The earlier tokens that the token after `length` others attends."""
        return range(max(length + 1 - self.window, 0), length)

    def reserve(self, length: int) -> None:
        """Frees what neither the next token nor a kept length needs, and makes room to `length`."""
        self._free_the_rest(range(self.needed_at(self.length).start, length))
        if blocks_for(length) > len(self._table):
            self._renew_handle(2 * blocks_for(length))
        for block in range(self.length // BLOCK, blocks_for(length)):
            if block not in self._pages:
                self._set_page(block, allocate(self.shape.page, self.dtype))

    def widen(self) -> None:
        """Makes the rows float32, for a number that did not fit."""
        pages = {block: widened(page, "float32") for block, page in self._pages.items()}
        self.dtype = "float32"
        for block, page in pages.items():
            self._set_page(block, page)
        self._renew_handle(len(self._table))

    def reachable(self, length: int) -> int:
        """The longest length, up to this one, whose window is held."""
        ends = ((run, min(run.stop, length)) for run in self._runs())
        return max((end for run, end in ends if self.needed_at(end).start >= run.start), default=0)

    def truncate(self, length: int) -> None:
        """To a reachable length."""
        needed = self.needed_at(length).start
        runs = [run for run in self._runs() if run.start <= needed]
        self._first = runs.pop().start if runs and length else length
        self._earlier, self.length = runs if length else [], length

    def copy_from(self, other: "HostWindow", length: int) -> None:
        """Takes the window of one of the other's reachable lengths. It must itself be empty."""
        needed, self.dtype = other.needed_at(length), other.dtype
        self._renew_handle(2 * blocks_for(length))
        for block in _blocks_of([self._first_between(0, length), needed]):
            self._set_page(block, allocate(self.shape.page, self.dtype))
            self._pages[block][:] = other._pages[block]
        self._first, self.length = needed.start, length

    def gather(self, start: int, part: int) -> Array:
        """A copy of the keys (part 0) or values (1) from `start` on that the next token needs."""
        return self._copy(range(max(start, self.needed_at(self.length).start), self.length), part)

    def gather_first(self, start: int, part: int) -> Array:
        """As `gather`, of the first tokens."""
        return self._copy(self._first_between(start, self.length), part)

    def extend_first(self, keys: Array, values: Array, stop: int) -> None:
        """Before `extend`, writes what `gather_first` gave from the present length on."""
        tokens = self._first_between(self.length, stop)
        self._check_rows(keys, values, len(tokens))
        if tokens:
            self._write(keys, values, tokens.stop)

    def extend(self, keys: Array, values: Array, stop: int) -> None:
        """Adds what `gather` gave from the present length on, in a window of `stop` tokens."""
        start = max(self.length, self.needed_at(stop).start)
        self._check_rows(keys, values, stop - start)
        if start > self.length:
            self._earlier, self._first, self.length = self._runs(), start, start
        self._write(keys, values, stop)
        self.length = stop

    def _first_between(self, start: int, stop: int) -> range:
        return range(start, min(self.first_tokens, stop))

    def _copy(self, tokens: range, part: int) -> Array:
        out, start = np.empty(self.shape.rows(len(tokens)), numpy_dtype(self.dtype)), tokens.start
        for block in _blocks_of([tokens]):
            low, high = max(start, block * BLOCK), min(tokens.stop, (block + 1) * BLOCK)
            rows = self._pages[block][:, :, part, low - block * BLOCK : high - block * BLOCK]
            out[:, :, low - start : high - start] = rows[..., : self.shape.head_dim]
        return out

    def _check_rows(self, keys: Array, values: Array, count: int) -> None:
        if not keys.shape == values.shape == (expected := self.shape.rows(count)):
            raise ValueError(f"a window needs rows of {list(expected)}, not {list(keys.shape)}")

    def _write(self, keys: Array, values: Array, stop: int) -> None:
        self.reserve(stop)
        keys, values = (np.ascontiguousarray(as_float32(rows)) for rows in (keys, values))
        while not lib.append(self.handle, self.length, view_of(keys), view_of(values)):
            self.widen()

    def _runs(self) -> list[range]:
        return [*self._earlier, range(self._first, self.length)]

    def _free_the_rest(self, current: range) -> None:
        wanted = [range(self.first_tokens), *map(self.needed_at, self.kept), current]
        blocks = {b for x in wanted for b in range(x.start // BLOCK, blocks_for(x.stop))}
        for block in self._pages.keys() - blocks:
            self._forget(block * BLOCK, (block + 1) * BLOCK)
            del self._pages[block]

    def _forget(self, start: int, stop: int) -> None:
        """Takes these tokens out of the runs."""
        pieces = [
            piece
            for run in self._runs()
            for piece in (
                range(run.start, min(run.stop, start)),
                range(max(run.start, stop), run.stop),
            )
            if piece
        ]
        first = pieces.pop().start if pieces and pieces[-1].stop == self.length else self.length
        self._earlier, self._first = pieces, first

    def _set_page(self, block: int, page: Array) -> None:
        self._table[block] = address(page)
        self._pages[block] = page

    def _renew_handle(self, blocks: int) -> None:
        table = np.pad(self._table, (0, blocks - len(self._table)))
        sizes = self.shape.batch, self.shape.num_kv_heads, self.shape.head_dim, self.shape.width
        handle = lib.Index(address(table), 0, ROW_TYPES.index(self.dtype), *sizes)
        self._table, self.handle = table, handle


def _blocks_of(runs: list[range]) -> set[int]:
    return {b for run in runs if run for b in range(run.start // BLOCK, blocks_for(run.stop))}
