"""A cache with the tokens that it holds, which follows a text as that text changes."""

import sys
from collections.abc import Sequence

import numpy as np

from foveal.cache.layered import LayeredCache
from foveal.engine.store.clients import OWNER, reusable, whole_blocks
from foveal.engine.store.match import PrefixMatch
from foveal.engine.store.prefixes import PrefixStore
from foveal.engine.tokens import (
    CHUNK_TOKENS,
    Packed,
    common_packed_prefix,
    common_prefix,
    packed,
    shareable,
)
from foveal.models.base import Model, Observer, Span, Watch

SPARE_TOKENS = 1024  # Room for an answer after a prompt, since an index that grows is copied.
_SKIP_LOOKUP_TOKENS = 32  # Up to this many, prefill is faster than searching the prefix store.
# A cache that forgets stores its windows and states in every segment, so it has longer ones.
_FORGETFUL_SEGMENT_TOKENS = 4 * CHUNK_TOKENS
# Templates of thinking models end a prompt with a few tokens that the next turn's leaves out.
_REWRITTEN_TOKENS = 8


class SequenceState:
    """Makes the spans that take its cache to a prompt, and then on from there.

    The caller runs each span through the model, and then calls `commit`. If any of that fails or
    is interrupted, the next `set_prompt` starts from the part of the cache that is still sound.
    """

    def __init__(self, model: Model, store: PrefixStore | None = None, client: str = OWNER) -> None:
        self._model, self._store, self.client = model, store, client
        self._long_rope_from = model.traits.long_rope_from or sys.maxsize
        self.cache = model.new_cache()
        self.ids: list[int] = []  # The tokens in the cache.
        self.prompt: Sequence[int] = ()
        self.saves = True  # Whether the store gets what it reads.
        self._packed_ids = self._packed_prompt = packed(())  # The first may lack the latest ids.
        self._peak_length = 0
        self._is_long = False  # Whether the keys have LongRoPE's frequencies for long texts.
        self._snapshot_at: set[int] = set()
        self._branch_point: int | None = None
        self._save_at: Sequence[int] = ()  # Those of the snapshots that the store gets too.
        self._match: PrefixMatch | None = None

    @property
    def peak_length(self) -> int:
        """The tokens that the cache has pages for. Truncating does not give pages back."""
        return max(self._peak_length, len(self.ids))

    def reusable_tokens(self, prompt: Packed) -> int:
        """How many of the cached tokens may serve as the beginning of a prompt."""
        shared = self._common(self._pack_ids(), prompt)
        # A match up to the end of an earlier text is reused whole, as a chat's next turn needs.
        ends = (end for end in (len(self.prompt), len(self.ids)) if end <= shared)
        return self.cache.reachable(max([reusable(shared, self.client), *ends]))

    @property
    def borrowed_tokens(self) -> int:
        """How many of the first tokens lie in another sequence's memory."""
        return self.cache.borrowed if isinstance(self.cache, LayeredCache) else 0

    @property
    def can_lend(self) -> bool:
        return isinstance(self.cache, LayeredCache) and self.cache.can_lend

    def lendable_tokens(self, prompt: Packed) -> int:
        """How many tokens a sequence for this prompt may borrow now."""
        shared = self._common(self._pack_ids(), prompt) if self.can_lend else 0
        return self.cache.reachable(reusable(shared, self.client))

    def foreseen_tokens(self, prompt: Packed) -> int:
        """How many it may borrow once this one has read its prompt that far."""
        shared = self._common(self._packed_prompt, prompt) if self.can_lend else 0
        return reusable(shared, self.client)

    def pause_at(self, length: int) -> None:
        """Ends a chunk of the prompt at this length, and keeps it reachable for a borrower."""
        if self.cache.forgets:
            self._snapshot_at.add(length)

    def shareable_tokens(self, length: int) -> int:
        tokens = max(len(self.ids), len(self.prompt))
        return shareable(length, tokens, self._model.traits.long_rope_from)

    def borrow(self, lender: "SequenceState", length: int, room: int) -> None:
        """Starts a new sequence from a lendable length, with room for `room` tokens."""
        assert isinstance(self.cache, LayeredCache)
        assert isinstance(lender.cache, LayeredCache)
        self.cache.borrow(lender.cache, length, room, lender.shareable_tokens(length))
        self.ids, self._is_long = lender.ids[:length], lender._is_long

    def set_prompt(
        self, prompt: Sequence[int], branch_point: int | None = None, boundaries: Sequence[int] = ()
    ) -> None:
        """Keeps what the cache shares with the prompt, and restores what the store has beyond.

        `branch_point` is the length at which later prompts are likely to part from this one, if
        that is known, and `boundaries` are earlier ones at which some may. A cache that forgets
        can return only to where it took a snapshot.
        """
        self._model.check_budget(len(prompt))
        is_long = len(prompt) >= self._long_rope_from
        if self.cache.forgets:
            self._plan_snapshots(prompt, branch_point, boundaries)
        self.truncate(self.reusable_tokens(packed_prompt := packed(prompt)))
        self.prompt, self._packed_prompt, self._is_long = prompt, packed_prompt, is_long
        self._peak_length = max(self._peak_length, len(prompt))  # Reserving may take the pages.
        self.cache.reserve(len(prompt), SPARE_TOKENS)
        if self._store is not None:
            self._match = self._store.match(prompt, is_long, self.client)
        self._restore()
        self._save()

    @property
    def is_prefilled(self) -> bool:
        return len(self.ids) >= len(self.prompt)

    def catch_up(self) -> None:
        """Restores whatever another sequence has stored of the prompt since the last lookup."""
        remaining = len(self.prompt) - len(self.ids)
        if self._match and self._match.can_save and remaining > _SKIP_LOOKUP_TOKENS:
            self._restore()
            self._save()

    def prefill_span(self, max_tokens: int = CHUNK_TOKENS) -> Span:
        """The prompt's next tokens. The span also ends where a segment or a snapshot is due."""
        start = len(self.ids)
        ends = (start + max_tokens, (start // CHUNK_TOKENS + 1) * CHUNK_TOKENS, len(self.prompt))
        stop = min(end for end in (*ends, *self._snapshot_at) if end > start)
        if self._is_long:  # A span takes the long frequencies only if it reaches their length.
            stop = max(stop, self._long_rope_from)
        return Span(self.prompt[start:stop], self.cache)

    def decode_span(
        self,
        tokens: Sequence[int],
        num_logits: int,
        observer: Observer | None = None,
        watch: Watch | None = None,
    ) -> Span:
        """Adds tokens after the prompt. They may pass LongRoPE's length only with their last.

        With several logits, the last tokens are a draft, which `truncate` may take back.
        """
        if not self._is_long and len(self.ids) + len(tokens) >= self._long_rope_from:
            tokens = [*self.ids, *tokens]  # Every key needs the other frequencies.
            self.truncate(0)
            self._is_long = True
        return Span(
            tokens, self.cache, num_logits, observer, is_tentative=num_logits > 1, watch=watch
        )

    def max_draft_tokens(self, length: int) -> int:
        """How many may follow a text of this length, and stay short of LongRoPE's length."""
        return sys.maxsize if self._is_long else max(self._long_rope_from - length - 1, 0)

    def commit(self, span: Span) -> None:
        """Records a span that has passed through the model."""
        self.ids += span.tokens
        if not span.num_logits:
            self._save()

    def truncate(self, length: int) -> None:
        """Goes back to this length, or to the last snapshot before it if the cache forgets."""
        self._peak_length, length = self.peak_length, self.cache.reachable(length)
        self._packed_ids = self._packed_ids[:length]
        del self.ids[length:]
        self.cache.truncate(length)

    def discard_damaged(self) -> bool:
        """Empties the cache after rows could not be read from a file.

        Returns True if a stored segment was at fault. It is then removed, so a new try can work.
        """
        self.truncate(0)
        return bool(self._store and self._match and self._store.remove_damaged(self._match))

    def _pack_ids(self) -> Packed:
        if latest := self.ids[len(self._packed_ids) :]:
            self._packed_ids = np.concatenate([self._packed_ids, packed(latest)])
        return self._packed_ids[: len(self.ids)]

    def _common(self, own: Packed, prompt: Packed) -> int:
        is_long = len(prompt) >= self._long_rope_from
        return common_packed_prefix(own, prompt) if is_long == self._is_long else 0

    def _plan_snapshots(
        self, prompt: Sequence[int], branch_point: int | None, boundaries: Sequence[int]
    ) -> None:
        shared, end = common_prefix(self.ids, prompt), len(prompt)
        if branch_point is not None:
            self._save_at = [*boundaries, branch_point]
        elif CHUNK_TOKENS <= shared < len(self.prompt) - _REWRITTEN_TOKENS:
            self._save_at = [reusable(shared, self.client)]  # Where this one parts from the last.
        else:  # Wherever a question of up to a chunk begins, one of these lies shortly before it.
            last_chunk = end // CHUNK_TOKENS * CHUNK_TOKENS
            self._save_at = [last_chunk - CHUNK_TOKENS, last_chunk]
        before_rewritten = max(whole_blocks(end - _REWRITTEN_TOKENS), branch_point or 0)
        self._snapshot_at = {*self._save_at, before_rewritten, end}
        self._branch_point = branch_point

    def _restore(self) -> None:
        if self._store is None or self._match is None:
            return
        ids, self.ids = self.ids, []  # If this is interrupted, nothing in the cache counts.
        # No memory is reserved for a copy of what it borrows or has lent.
        kept = self.cache.shared_tokens if isinstance(self.cache, LayeredCache) else 0
        self._store.restore(self._match, self.cache, kept)
        length, last = len(self.cache), self._match.steps[-1:]
        if (
            last
            and len(ids) < length < last[0].segment.stop
            and isinstance(self.cache, LayeredCache)
        ):
            self.cache.trim(self._peak_length)  # The whole segment was read.
        ids[length:] = self.prompt[len(ids) : length]  # Drops or adds only the difference.
        self.ids = ids

    def _save(self) -> None:
        length = len(self.ids)
        if length in self._snapshot_at:
            self.cache.snapshot(as_first=length == self._branch_point)
        segment_tokens = _FORGETFUL_SEGMENT_TOKENS if self.cache.forgets else CHUNK_TOKENS
        is_due = length in self._save_at or length % segment_tokens == 0 or self.is_prefilled
        if is_due and self.saves and self._store is not None and self._match is not None:
            self._store.save(self._match, self.cache)
