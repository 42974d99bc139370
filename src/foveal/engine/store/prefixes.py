"""Finds the longest stored prefix of a prompt, and stores the rest as it is prefilled."""

import errno
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from foveal import progress
from foveal.cache.base import ModelCache
from foveal.engine.store.clients import OWNER
from foveal.engine.store.folder import Folder, Segment
from foveal.engine.store.match import PrefixMatch, Step, stored_texts
from foveal.engine.tokens import CHUNK_TOKENS
from foveal.errors import FovealError
from foveal.formats import PREFIX
from foveal.host import tensorfile
from foveal.host.budget import BudgetError
from foveal.host.digest import digest
from foveal.host.native import lib
from foveal.models.base import Model

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # No fault of the file's.
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class PrefixStore:
    """One model's use of the folder. No failure here is an error: it warns, and the model reads."""

    def __init__(self, folder: Folder, limit: int, model: Model) -> None:
        self._folder, self._limit, self._model = folder, limit, model
        self._warned: set[str] = set()

    def match(self, ids: Sequence[int], is_long: bool, client: str) -> PrefixMatch:
        """Begins a prompt's use of the store. `is_long` tells LongRoPE's two sets of keys apart."""
        match = PrefixMatch(self._key(is_long, client), client, ids)
        try:
            self._folder.create()
            self._folder.sweep()
        except OSError as error:
            self._stop_saving(match, error)
        return match

    def restore(self, match: PrefixMatch, cache: ModelCache, kept: int) -> None:
        """Extends a cache that holds a beginning of the prompt, as far as the store can.

        It does nothing if that would replace any of the first `kept` tokens. If a segment fails,
        the cache may end up shorter than it was.
        """
        if not match.can_save:
            return
        tokens_of = partial(self._tokens_of, match)
        try:
            while match.update(self._folder.segments(), tokens_of, allow_parts=not cache.forgets):
                if self._load(match, cache, kept):
                    self._folder.touch(match.ends())
                    break
        except (OSError, FovealError) as error:
            self._stop_saving(match, error)
        with suppress(OSError):  # Other files may have filled the disk since the last write.
            self._folder.leave_room()

    def save(self, match: PrefixMatch, cache: ModelCache) -> None:
        """Stores what the store lacks of a cache that holds a beginning of the prompt."""
        while match.can_save and match.length < len(cache):
            stop = len(cache) if cache.forgets else min(match.length + CHUNK_TOKENS, len(cache))
            try:
                self._write(match, cache, stop)
            except (OSError, FovealError) as error:
                self._stop_saving(match, error)

    def stored_tokens(self, ids: Sequence[int]) -> int:
        """How many of the first tokens of one of the owner's prompts `restore` would give."""
        traits = self._model.traits
        is_long = traits.long_rope_from is not None and len(ids) >= traits.long_rope_from
        match = PrefixMatch(self._key(is_long, OWNER), OWNER, ids)
        with suppress(OSError):
            tokens_of = partial(self._tokens_of, match)
            match.update(self._folder.segments(), tokens_of, allow_parts=not traits.forgets)
        return match.length

    def texts(self) -> Iterator[list[int]]:
        """The tokens of each of the owner's stored texts that no other continues."""
        for is_long in (False, True):
            match = PrefixMatch(self._key(is_long, OWNER), OWNER, ())
            with suppress(OSError):
                own = [segment for segment in self._folder.segments() if segment.key == match.key]
                yield from stored_texts(own, partial(self._tokens_of, match))

    def remove_damaged(self, match: PrefixMatch) -> bool:
        """Checks a prompt's segments whole, after a read in place failed. True if any is bad."""
        for step in match.steps:
            try:
                with tensorfile.read(self._folder.file(step.segment), PREFIX) as file:
                    for name in file:
                        file[name]
            except FovealError as error:
                self._discard(match, step.segment, error)
        return any(step.segment in match.unusable for step in match.steps)

    def _key(self, is_long: bool, client: str) -> str:
        return digest([self._model.fingerprint, is_long]) + client

    def _tokens_of(self, match: PrefixMatch, segment: Segment) -> list[int]:
        try:
            with tensorfile.read(self._folder.file(segment), PREFIX) as file:
                tokens: list[int] = file["token_ids"][0].tolist()
                return tokens
        except FovealError as error:
            self._discard(match, segment, error)
            return []

    def _load(self, match: PrefixMatch, cache: ModelCache, kept: int) -> bool:
        """False if a segment failed. The cache then still holds a beginning of the prompt."""
        steps = [step for step in match.steps if step.reach > len(cache)]
        if not steps:
            return True
        if cache.reachable(steps[0].segment.start) != steps[0].segment.start:
            steps = match.steps
        if steps[0].segment.start < kept:
            return True
        start, stop = steps[0].segment.start, steps[-1].reach
        with progress.Step("Restoring what was read before", stop - start, "tokens") as restoring:
            for step in steps:
                try:
                    self._load_step(step, cache)
                except (BudgetError, lib.RowsError):  # This segment is not to blame.
                    raise
                except FovealError as error:
                    self._discard(match, step.segment, error)
                    return False
                restoring.update(step.reach - start)
        return True

    def _load_step(self, step: Step, cache: ModelCache) -> None:
        segment = step.segment
        with tensorfile.read(self._folder.file(segment), PREFIX) as file:
            if file.fields["name"] != segment.name:
                raise tensorfile.DamagedFileError(file.path, "it was renamed")
            cache.truncate(segment.start)
            try:
                cache.restore(file, segment.stop)
            except Exception:
                cache.truncate(cache.reachable(segment.start))
                raise
        cache.truncate(step.reach)

    def _write(self, match: PrefixMatch, cache: ModelCache, stop: int) -> None:
        start, segment, traits = match.length, match.next_segment(stop), self._model.traits
        tensors = {"token_ids": np.array([match.ids[start:stop]], np.int64)}
        tensors |= cache.export(start, stop)
        fields = {
            "name": segment.name,
            "model": traits.name,
            "weights": traits.weight_format,
            "threshold": traits.threshold,
        }
        chain = [*(step.segment for step in match.steps), segment]
        if not self._folder.leave_room(sum(x.nbytes for x in tensors.values()), chain):
            raise FovealError(
                f"the disk of {self._folder.root} has room for only {start} tokens of this "
                f"prompt; free some space, or set FOVEAL_CACHE_DIR"
            )
        try:
            tensorfile.write(self._folder.file(segment), PREFIX, fields, tensors, durable=False)
        except FovealError as error:
            # A quota does not show in the free space, and safetensors gives causes only in words.
            full = any(os.strerror(code) in str(error) for code in _NO_SPACE)
            if full and self._folder.halve(chain):
                return  # `save` tries again.
            raise
        if not self._folder.evict(self._limit, chain):
            self._folder.remove(segment)
            raise FovealError(
                f"its limit of {self._limit / 1e6:,.0f} MB holds only {start} tokens of this "
                f"prompt; raise FOVEAL_CACHE_SIZE"
            )
        match.append(segment)
        # A segment that this text shares in part must not look older, or it would be evicted first.
        self._folder.touch(match.ends())

    def _discard(self, match: PrefixMatch, segment: Segment, error: FovealError) -> None:
        match.unusable.add(segment)
        if isinstance(error.__cause__, FileNotFoundError):  # Another process evicted it.
            return
        if getattr(error.__cause__, "errno", None) in _SHORTAGES:
            self._warn("open", f"reading again what the prefix store cannot open: {error}")
            return
        self._warn("discard", f"reading again what the prefix store lost: {error}")
        with suppress(OSError):
            self._folder.remove(segment)

    def _stop_saving(self, match: PrefixMatch, error: Exception) -> None:
        match.can_save = False
        cause = f"{self._folder.path}: {error.strerror}" if isinstance(error, OSError) else error
        self._warn("save", f"the prefix store cannot keep what is read: {cause}")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=1)
