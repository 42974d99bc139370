"""The caches in memory, under one limit. The idle ones wait for their conversation's next turn."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from foveal.cache.layered import LayeredCache
from foveal.engine.request import Holder
from foveal.engine.sequence import SPARE_TOKENS, SequenceState
from foveal.engine.store.clients import OWNER
from foveal.engine.store.prefixes import PrefixStore
from foveal.engine.tokens import Packed
from foveal.host.layout import BLOCK
from foveal.models.base import Model

_MAX_IDLE = 64  # Each request compares its prompt with all of them.
_MIN_LOAN_TOKENS = 64  # Fewer are read in about the time that a new cache takes to set up.


@dataclass(frozen=True)
class Reading:
    """A sequence on its way to the first `length` tokens of its prompt, which another will want."""

    sequence: SequenceState
    prompt: Sequence[int]
    length: int

    @property
    def is_over(self) -> bool:
        return self.sequence.prompt is not self.prompt or len(self.sequence.ids) >= self.length


class CachePool:
    """Hands sequences to requests, each with memory reserved for some number of tokens.

    A new sequence borrows the beginning that it shares with another of the same client. The lender
    then stays in memory, unchanged that far, for as long as a borrower does.

    Without a `limit` in bytes, a client has no more sequences than it has needed at once, or
    than it has holders.
    """

    def __init__(self, model: Model, store: PrefixStore | None, limit: int | None) -> None:
        self._model, self._store = model, store
        self.limit = math.inf if limit is None else limit
        self.used = 0
        self.on_evict: Callable[[], None] = lambda: None
        self._reserved: dict[SequenceState, int] = {}  # Bytes, for busy and idle ones alike.
        self._idle: list[SequenceState] = []  # The least recently used first.
        self._lenders: dict[SequenceState, SequenceState] = {}  # By borrower.
        self._held: WeakKeyDictionary[Holder, SequenceState] = WeakKeyDictionary()

    def bytes_for(self, tokens: int) -> int:
        return 0 if self.limit == math.inf else self._model.cache_bytes(tokens, SPARE_TOKENS)

    def take(
        self, client: str, prompt: Packed, tokens: int, holder: Holder | None = None
    ) -> SequenceState | None:
        """A prompt's best sequence, with room for `tokens`. None if busy ones hold too much."""
        others = {sequence for other, sequence in self._held.items() if other is not holder}
        sequence = self._take(client, prompt, tokens, others)
        if holder is not None and sequence is not None:
            self._held[holder] = sequence
            for unwanted in self._evictable(*others):  # Those of conversations that have ended.
                self._evict(unwanted)
        return sequence

    def cached_texts(self) -> Iterator[Sequence[int]]:
        """The tokens of each text that the commands and sessions have in memory or in the store."""
        yield from (s.ids[:] for s in list(self._reserved) if s.client == OWNER)
        yield from self._store.texts() if self._store else ()

    def stored_tokens(self, prompt: Sequence[int]) -> int:
        """How much of a command's prompt the prefix store holds now."""
        return self._store.stored_tokens(prompt) if self._store else 0

    def reader_of(self, client: str, prompt: Packed) -> Reading | None:
        """A busy sequence that is yet to read the prompt's beginning, if that is worth the wait."""
        busy = [s for s in self._busy() if s.client == client and not s.is_prefilled]
        readings = [Reading(s, s.prompt, s.foreseen_tokens(prompt)) for s in busy]
        best = max((r for r in readings if not r.is_over), key=lambda r: r.length, default=None)
        if best is None:
            return None
        at_hand = max(self._closest(client, prompt)[1], self._best_lender(client, prompt)[1])
        if best.length < at_hand + _MIN_LOAN_TOKENS:
            return None
        best.sequence.pause_at(best.length)
        return best

    def grow(self, sequence: SequenceState, tokens: int) -> bool:
        """Reserves room for `tokens` in a busy sequence, if there is that much."""
        if has_room := self._make_room(sequence, tokens, sequence.borrowed_tokens):
            self._reserve(sequence, tokens)
        return has_room

    def give_back(self, sequence: SequenceState) -> None:
        self._reserve(sequence, 0)
        self._idle.append(sequence)
        if len(self._idle) > _MAX_IDLE:
            self._evict_one(self._evictable(None))

    def reclaim(self) -> None:
        """Makes every sequence idle, for when no request is left to give one back."""
        self.used = sum(self._reserved.values())
        self._forget_loans()
        for sequence in self._busy():
            self.give_back(sequence)

    def clear(self, but_for: Packed | None = None) -> None:
        """Drops the idle caches, but for what busy ones need, and one that a prompt would use."""
        reused = {} if but_for is None else {s: s.reusable_tokens(but_for) for s in self._idle}
        useful = (s for s, tokens in reused.items() if 2 * tokens >= s.peak_length)
        for sequence in self._evictable(max(useful, key=reused.__getitem__, default=None)):
            self._evict(sequence)

    def _take(
        self, client: str, prompt: Packed, tokens: int, held: Collection[SequenceState]
    ) -> SequenceState | None:
        idle, reused = self._closest(client, prompt, held)
        lender, lendable = self._best_lender(client, prompt, idle)
        if lender and lendable >= reused + _MIN_LOAN_TOKENS:
            if idle and self.limit == math.inf and not self._lent_tokens(idle):
                self._evict(idle)  # Nothing else bounds the idle ones.
            if borrower := self._take_borrower(lender, lendable, tokens):
                return borrower
        if idle in self._idle and self._take_idle(idle, reused, tokens):
            return idle
        if not self._free(self.bytes_for(tokens), keep=None):
            return None
        sequence = SequenceState(self._model, self._store, client)
        self._reserve(sequence, tokens)
        return sequence

    def _busy(self) -> list[SequenceState]:
        return [sequence for sequence in self._reserved if sequence not in self._idle]

    def _closest(
        self, client: str, prompt: Packed, held: Collection[SequenceState] = ()
    ) -> tuple[SequenceState | None, int]:
        """The idle sequence to go on with, and how many of its tokens would stay."""
        free = (s for s in reversed(self._idle) if s.client == client and s not in held)
        shared = {s: s.reusable_tokens(prompt) for s in free}
        shared = {s: n for s, n in shared.items() if n >= self._lent_tokens(s)}
        if self.limit < math.inf:
            # Taking another conversation's cache for a few shared tokens would cost it the rest.
            shared = {s: n for s, n in shared.items() if 2 * n >= min(len(s.prompt), len(s.ids))}
        return max(shared.items(), key=lambda pair: pair[1], default=(None, 0))

    def _best_lender(
        self, client: str, prompt: Packed, besides: SequenceState | None = None
    ) -> tuple[SequenceState | None, int]:
        """Of equals, one that shares, and then the oldest, which keeps few in memory."""
        others = (s for s in self._reserved if s.client == client and s is not besides)
        loans = ((s, s.lendable_tokens(prompt)) for s in others)
        return max(loans, key=lambda x: (x[1], x[0].shareable_tokens(x[1])), default=(None, 0))

    def _take_idle(self, sequence: SequenceState, kept: int, tokens: int) -> bool:
        borrowed = sequence.borrowed_tokens
        if not self._make_room(sequence, tokens, min(borrowed, kept // BLOCK * BLOCK)):
            return False
        self._idle.remove(sequence)
        if kept < borrowed:
            sequence.truncate(kept)  # So that what it will no longer borrow is counted.
        self._reserve(sequence, tokens)
        return True

    def _take_borrower(
        self, lender: SequenceState, length: int, tokens: int
    ) -> SequenceState | None:
        shared = lender.shareable_tokens(length)
        if not self._free(self._bytes(lender, tokens, shared), keep=lender):
            return None
        sequence = SequenceState(self._model, self._store, lender.client)
        sequence.borrow(lender, length, tokens + SPARE_TOKENS)
        while shared and shared <= lender.borrowed_tokens:
            lender = self._lenders[lender]
        if shared:
            self._lenders[sequence] = lender
        self._reserve(sequence, tokens)
        return sequence

    def _lent_tokens(self, lender: SequenceState) -> int:
        return max((s.borrowed_tokens for s, x in self._lenders.items() if x is lender), default=0)

    def _bytes(self, like: SequenceState, tokens: int, borrowed: int) -> int:
        """What a sequence of the same kind takes, besides what it borrows."""
        if borrowed and self.limit < math.inf:
            assert isinstance(like.cache, LayeredCache)
            return like.cache.spec.nbytes(tokens, borrowed)
        return self.bytes_for(tokens)

    def _make_room(self, sequence: SequenceState, tokens: int, borrowed: int) -> bool:
        """Evicts idle caches until `sequence` can grow to `tokens`, or none if that cannot do."""
        size = self._bytes(sequence, max(tokens, sequence.peak_length), borrowed)
        return self._free(max(size - self._reserved[sequence], 0), keep=sequence)

    def _free(self, extra: int, keep: SequenceState | None) -> bool:
        evictable = self._evictable(keep) if self.used + extra > self.limit else []
        if self.used + extra - sum(self._reserved[other] for other in evictable) > self.limit:
            return False
        while self.used + extra > self.limit:
            self._evict_one(evictable)
        return True

    def _evictable(self, *keep: SequenceState | None) -> list[SequenceState]:
        """The idle sequences whose memory neither a busy one nor `keep` needs."""
        needed = set()
        for sequence in [*self._busy(), *keep]:
            while sequence is not None and sequence not in needed:
                needed.add(sequence)
                sequence = self._lenders.get(sequence) if sequence.borrowed_tokens else None
        return [sequence for sequence in self._idle if sequence not in needed]

    def _evict_one(self, evictable: list[SequenceState]) -> None:
        """The least recently used that no other borrows from, since only that frees memory."""
        if sequence := next((s for s in evictable if not self._lent_tokens(s)), None):
            evictable.remove(sequence)
            self._evict(sequence)

    def _reserve(self, sequence: SequenceState, tokens: int) -> None:
        size = self._bytes(sequence, max(tokens, sequence.peak_length), sequence.borrowed_tokens)
        self.used += size - self._reserved.get(sequence, 0)
        self._reserved[sequence] = size

    def _evict(self, sequence: SequenceState) -> None:
        self._idle.remove(sequence)
        self.used -= self._reserved.pop(sequence)
        self._forget_loans()
        self.on_evict()

    def _forget_loans(self) -> None:
        """Those of sequences that have left the pool."""
        self._lenders = {s: x for s, x in self._lenders.items() if {s, x} <= self._reserved.keys()}
        self._held = WeakKeyDictionary({h: s for h, s in self._held.items() if s in self._reserved})
