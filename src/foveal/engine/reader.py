"""A model with a cache that follows a changing text, and reads only what is new in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from foveal.engine.reading import CHUNK, chunks, common_prefix, long_from
from foveal.engine.store.prefixes import PrefixStore
from foveal.errors import FovealError
from foveal.hf.cache import Cache
from foveal.hf.layers import length_of
from foveal.hf.rewind import Mark, crop_to, is_croppable
from foveal.hf.state import decoder_of

_RECENT_MARKS = 3  # Kept besides the earliest. Each holds a copy of every sliding window.


class Reader:
    """Any call may be interrupted; the next then starts from what is still sound."""

    def __init__(self, model: PreTrainedModel, store: PrefixStore | None = None) -> None:
        self.model, self._store = model, store
        self._decoder, self._long_from = decoder_of(model), long_from(model)
        self._cache = Cache(model)
        self.croppable = is_croppable(self._cache)
        self._ids: list[int] = []
        self._long = False  # Whether LongRoPE read them as a long text.
        self._marks: list[Mark] = []
        self._torn = False  # Whether the cache may hold something other than `_ids`.

    def read(self, ids: Sequence[int], marks: Sequence[int] = ()) -> Iterator[int]:
        """Makes the cache hold `ids`. Yields its length at the start and after each chunk.

        `marks` are lengths at which later texts are likely to part from this one. A cache that
        cannot be cropped can return only to those, and to the ends of recent texts.
        """
        long = self._long_from is not None and len(ids) >= self._long_from
        with torch.inference_mode():
            self._rewind(common_prefix(self._ids, ids) if long == self._long else 0)
            self._long = long
            if self._store is not None:
                self._restore(self._store, ids)
        marks = () if self.croppable else (*marks, len(ids))
        self._keep(marks)
        yield len(self._ids)
        for span in chunks(self.model, len(ids), CHUNK, len(self._ids), marks):
            with self._adding(ids[span]) as tokens:
                self._decoder(input_ids=tokens, cache=self._cache, use_cache=True)
            self._keep(marks)
            yield span.stop

    def step(self, token: int) -> Tensor:
        """Adds a token to what `read` left. Returns the logits for the next, [1, vocabulary]."""
        ids = [token]
        if len(self._ids) + 1 == self._long_from and not self._long:
            ids = [*self._ids, token]
            self._rewind(0)
            self._long = True
        with self._adding(ids) as tokens:
            last = {"logits_to_keep": 1} if len(ids) > 1 else {}
            output = self.model(input_ids=tokens, cache=self._cache, use_cache=True, **last)
        logits: Tensor = output.logits[:, -1].float()
        return logits

    @contextmanager
    def _adding(self, ids: Sequence[int]) -> Iterator[Tensor]:
        self._torn = True
        with torch.inference_mode():
            yield torch.tensor([ids])
        if length_of(self._cache) != len(self._ids) + len(ids):
            raise FovealError(
                f"{self._decoder.config.model_type} models do not keep their state in a "
                f"transformers cache, which Foveal needs to read in chunks"
            )
        self._ids += ids
        self._torn = False

    def _rewind(self, length: int) -> None:
        """Goes back to at most `length` tokens."""
        if length == len(self._ids) and not self._torn:
            return
        self._torn = True
        self._marks = [mark for mark in self._marks if 0 < mark.length <= length]
        if not self.croppable:
            length = self._marks[-1].length if self._marks else 0
        del self._ids[length:]
        if length == 0:
            self._cache = Cache(self.model)
        elif self.croppable:
            crop_to(self._cache, length)
        else:
            self._marks[-1].restore(self._cache)
        self._torn = False

    def _restore(self, store: PrefixStore, ids: Sequence[int]) -> None:
        # If this is interrupted, nothing in the cache counts.
        marks, self._marks, self._ids, self._torn = self._marks, [], [], True
        store.restore(self._cache, ids, self._long)
        self._ids = list(ids[: length_of(self._cache)])
        self._marks = [mark for mark in marks if mark.length <= len(self._ids)]
        self._torn = False

    def _keep(self, marks: Sequence[int]) -> None:
        length = len(self._ids)
        with torch.inference_mode():
            if length in marks and not any(mark.length == length for mark in self._marks):
                self._marks.append(Mark(self._cache))
                del self._marks[1:-_RECENT_MARKS]
            if self._store is not None:
                self._store.save(self._cache, self._ids, CHUNK)
