"""A transformers cache that knows its model and its tokens, and can be saved."""

import os
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from foveal.errors import FovealError
from foveal.formats import CACHE
from foveal.hf.identity import difference, identify, witness
from foveal.hf.layers import adopt, length_of, paged_storages
from foveal.hf.mixers import slots_of
from foveal.hf.segments import check_storable, extend, extract, is_level, tail_checksums
from foveal.hf.state import decoder_of, enabled_state
from foveal.hf.transcript import Transcript
from foveal.ops import tensorfile
from foveal.ops.backends import why_no_kernels
from foveal.ops.checks import check_cache_dtype


class _Owner:
    """A model that a cache and its copies refer to, but neither keep alive nor pickle."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._reference = None if model is None else weakref.ref(model)

    def __call__(self) -> nn.Module | None:
        return None if self._reference is None else self._reference()

    def __deepcopy__(self, memo: Any) -> "_Owner":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Owner, ()


class Cache(DynamicCache):
    """A cache for an enabled model, to pass as `cache=`, keep between calls and save.

    It holds an index for each layer that the index serves, and transformers' own cache for the
    others. `cache_dtype` defaults to the one given to `enable`.
    """

    def __init__(self, model: nn.Module, *, cache_dtype: torch.dtype | None = None) -> None:
        check_cache_dtype(cache_dtype)
        decoder = decoder_of(model)
        state = enabled_state(decoder)
        super().__init__(config=decoder.config)
        self._owner, self._decoder = _Owner(model), _Owner(decoder)
        self._cache_dtype = cache_dtype or state.cache_dtype
        self._transcript = Transcript()
        self._witness: int | None = None  # Of the weights that read the tokens.
        if not why_no_kernels(decoder.device):
            adopt(self, decoder.config, state, self._cache_dtype)
        for slot in slots_of(decoder):
            slot.prepare(self)

    @property
    def token_ids(self) -> Tensor:
        """[batch, tokens], with -1 for any that came as embeddings or while Foveal was disabled."""
        return self._transcript.ids(length_of(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tokens, keys, values and index to one file, whole or not at all."""
        model, length = self._owner() or self._decoder(), length_of(self)
        if model is None:
            raise FovealError("cannot save a cache without its model; keep the model until then")
        check_storable(self)
        if decoder_of(model).config.model_type == "recurrent_gemma":
            raise FovealError("cannot save this cache: the model keeps part of its state itself")
        if length and self._witness != witness(decoder_of(model)):
            raise FovealError(
                "cannot save this cache: it was not filled by its model alone, enabled and with "
                "the weights and adapters that it has now"
            )
        if not is_level(self):
            raise FovealError("cannot save this cache: a call stopped partway through its layers")
        thresholds = self._transcript.thresholds(length)
        if len(thresholds) > 1:
            raise FovealError(f"cannot save a cache filled at several thresholds: {thresholds}")
        threshold = thresholds[0] if thresholds else enabled_state(decoder_of(model)).threshold
        for storage in paged_storages(self):  # Or the new checksums would vouch for any damage.
            storage.verify_stored()
        tensors = extract(self, 0, length)
        identity = identify(model, threshold, self._cache_dtype)
        tensorfile.write(
            Path(os.path.realpath(path)),
            CACHE,
            {"model": identity, "tails": tail_checksums(tensors)},
            {"token_ids": self.token_ids, **tensors},
            durable=True,
        )

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: nn.Module,
        *,
        cache_dtype: torch.dtype | None = None,
    ) -> "Cache":
        """Opens a saved cache for an enabled model, or says why it belongs to another."""
        cache, decoder = cls(model, cache_dtype=cache_dtype), decoder_of(model)
        threshold = enabled_state(decoder).threshold
        ours = identify(model, threshold, cache._cache_dtype)
        with tensorfile.read(Path(path), CACHE) as file, torch.no_grad():
            if reason := difference(file.fields["model"], ours):
                raise FovealError(f"{file.path} does not belong to this model: {reason}")
            ids = file["token_ids"]
            cache._record(decoder, ids, threshold)
            extend(cache, decoder, file, ids.shape[1])
        return cache

    def _record(self, decoder: nn.Module, new: Tensor, threshold: float) -> None:
        """Notes the tokens that a call is about to add."""
        length = length_of(self)
        # Checking the weights takes a millisecond, too long for every step of decoding.
        if length == 0:
            self._witness = witness(decoder)
        elif decoder is not self._decoder() or (
            new.shape[1] > 1 and self._witness != witness(decoder)
        ):
            self._witness = None
        self._transcript.record(length, new, threshold)

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self._transcript.fit(length_of(self))

    def reset(self) -> None:
        super().reset()
        self._transcript, self._witness = Transcript(), None

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        super().reorder_cache(beam_idx)
        self._transcript.select(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._transcript.select(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._transcript.repeat(repeats)
