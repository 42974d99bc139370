"""A transformers cache that knows its model and its tokens, and can be saved."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from foveal.errors import FovealError
from foveal.formats import CACHE
from foveal.hf.caching.layers import adopt, length_of, lengths_of, rows_in
from foveal.hf.caching.pad_tokens import looks_padded
from foveal.hf.caching.segments import check_storable, checksums_of_rows, extend, extract, is_level
from foveal.hf.caching.stamp import Detail, ModelReference, Stamp
from foveal.hf.caching.transcript import UNKNOWN, Transcript, to_table
from foveal.hf.hooks.slots import slots_of
from foveal.hf.identity import identify, stored_difference
from foveal.hf.rotary import frequencies_for
from foveal.hf.state import decoder_of, enabled_state
from foveal.ops import tensorfile
from foveal.ops.backends import why_no_kernels
from foveal.ops.checks import check_cache_dtype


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
        self._start(model, cache_dtype or state.cache_dtype, "checksums")
        if not why_no_kernels(decoder.device):
            adopt(self, decoder.config, state, self._cache_dtype)
        for slot in slots_of(decoder):
            slot.prepare(self)

    def _start(self, model: nn.Module, cache_dtype: torch.dtype | None, detail: Detail) -> None:
        self._owner, self._decoder = ModelReference(model), ModelReference(decoder_of(model))
        self._cache_dtype = cache_dtype
        self._transcript = Transcript()
        self._stamp = Stamp(detail)
        # A cache is "torn" while a change has reached only some of its layers. The flag is set
        # during every change, so it stays set if the change is interrupted.
        self._torn = False
        self._call_start: int | None = None  # The length before the latest call.
        # A cache is "regular" if every layer holds every token. Cross-attention layers do not, and
        # such caches are not checked against calls.
        self._regular = True

    @property
    def token_ids(self) -> Tensor:
        """[batch, tokens], with -1 for any that came as embeddings or while Foveal was disabled."""
        return torch.from_numpy(self._contents().ids.copy())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tokens, padding, keys, values and index to one file, whole or not at all."""
        model, contents = self._owner() or self._decoder(), self._contents()
        if model is None:
            raise FovealError("cannot save a cache without its model; keep the model until then")
        check_storable(self)
        decoder = decoder_of(model)
        if decoder.config.model_type == "recurrent_gemma":
            raise FovealError("cannot save this cache: the model keeps part of its state itself")
        if self._torn or not is_level(self):
            raise FovealError("cannot save this cache: a call stopped partway through its layers")
        thresholds = contents.thresholds or [enabled_state(decoder).threshold]
        identity = identify(model, thresholds[0], self._cache_dtype)
        if contents.length and not self._stamp.is_only_of(decoder, identity["tensors"]):
            raise FovealError(
                "cannot save this cache: it was not filled by its model alone, enabled and with "
                "the weights and adapters that it has now"
            )
        if len(thresholds) > 1:
            raise FovealError(f"cannot save a cache filled at several thresholds: {thresholds}")
        fields, columns = contents.export()
        tensors = extract(self, 0, contents.length)
        tensorfile.write(
            Path(os.path.realpath(path)),
            CACHE,
            {"model": identity, **fields},
            {**columns, **tensors, **checksums_of_rows(tensors)},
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
        state = enabled_state(decoder)
        ours = identify(model, state.threshold, cache._cache_dtype)
        with tensorfile.read(Path(path), CACHE) as file, torch.no_grad():
            if reason := stored_difference(file.fields["model"], ours, model):
                raise FovealError(f"{file.path} does not belong to this model: {reason}")
            contents = cache._transcript = Transcript.restore(file.fields, file, state.threshold)
            extend(cache, decoder, file, contents.length)
        cache._stamp.take(decoder, ours["tensors"])
        # Files of the first release hold neither frequencies nor a mask, so both are inferred.
        if contents.length and contents.frequencies is None:
            contents.frequencies = frequencies_for(state.scalings, contents.length)
        if contents.length and (contents.mask == UNKNOWN).all():
            configs = decoder.config, getattr(model, "generation_config", None)
            contents.lacks_mask = looks_padded(contents.ids, *configs)
        return cache

    def crop(self, tokens_to_remove: int) -> None:
        torn, lengths = self._torn, lengths_of(self)
        try:
            with self._changing():
                super().crop(tokens_to_remove)
                self._contents()
        except Exception:
            if lengths_of(self) == lengths:  # The first layer refused, so nothing has changed.
                self._torn = torn
            raise

    def reset(self) -> None:
        self._torn = True
        super().reset()
        for layer in self.layers:
            # Otherwise it would keep its old batch size.
            if isinstance(layer, LinearAttentionLayer):
                for flags in (
                    layer.is_conv_states_initialized,
                    layer.is_recurrent_states_initialized,
                ):
                    flags.update(dict.fromkeys(flags, False))
        self._transcript, self._stamp = Transcript(), Stamp(self._stamp.detail)
        self._regular, self._torn = True, False

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        with self._selecting(beam_idx):
            super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        with self._selecting(indices):
            super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(self._contents().rows, device="cpu").repeat_interleave(repeats)
        with self._selecting(rows):
            super().batch_repeat_interleave(repeats)

    def _contents(self) -> Transcript:
        """The transcript, first trimmed or extended to the cache's length and rows."""
        self._transcript.fit(length_of(self), rows_in(self))
        return self._transcript

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Leaves the cache marked as torn if the block does not finish."""
        torn, self._torn = self._torn, True
        yield
        self._torn = torn

    @contextmanager
    def _selecting(self, indices: Tensor) -> Iterator[None]:
        """Applies to the transcript the choice of rows that the block applies to the layers."""
        contents = self._contents()
        rows = torch.arange(contents.rows, device="cpu")
        if contents.length and rows_in(self) in (0, contents.rows):
            rows = rows[torch.as_tensor(indices).cpu()]
        with self._changing():
            yield
            contents.select(to_table(rows))


def scratch_cache(model: nn.Module, detail: Detail = "nothing") -> Cache:
    """A cache that skips checksumming the model's weights, which is slow.

    With the default `detail` it cannot notice edited weights, so use that only for a model that the
    user cannot reach.
    """
    cache = Cache(model)
    cache._stamp = Stamp(detail)
    return cache


def take_over(cache: Any, decoder: nn.Module) -> None:
    """If `cache` is a plain `DynamicCache`, turns it into a `Cache` in place.

    The tokens that it already holds are unknown to its transcript; later ones are recorded.
    """
    if type(cache) is not DynamicCache or cache.offloading:
        return
    state, lengths = enabled_state(decoder), lengths_of(cache)
    cache.__class__ = Cache
    ours = cast(Cache, cache)
    ours._start(decoder, state.cache_dtype, "sample")
    if length := length_of(cache):
        ours._contents().frequencies = frequencies_for(state.scalings, length)
        # If the indexed layers agree in length and others differ, that is by design, as with
        # cross-attention to an image. If the indexed layers disagree, the cache is torn.
        served = {held for number, held in enumerate(lengths) if state.serves(number)}
        ours._regular = is_level(cache) or len(served) > 1
