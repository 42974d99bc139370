"""`ExampleMemory`: learns tasks, recalls them for a prompt, and is saved and loaded."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foveal.errors import FovealError
from foveal.formats import EXAMPLES
from foveal.hf.caching.stamp import weights_sample, weights_version
from foveal.hf.identity import difference, identify, storage_type, stored_difference
from foveal.hf.state import decoder_of
from foveal.memory.induce.anchors import (
    Anchors,
    anchor_size,
    choose_anchors,
    pack_anchors,
    unpack_anchors,
)
from foveal.memory.induce.entries import (
    Entries,
    Example,
    Tokens,
    checked_examples,
    checked_ids,
    encode,
    pool,
    retrieval_keys,
)
from foveal.memory.induce.fitting import Objective, calibrate, select_entries
from foveal.memory.induce.hf import attending, check_architecture, final_states, ready_replica
from foveal.ops import tensorfile
from foveal.ops.checks import check_cache_dtype, check_count

# The initial one. It is low because mean states lie close together, so their cosines differ little.
_TEMPERATURE = 0.05


class ExampleMemory:
    """Teaches a causal LM one task after another in at most `budget` bytes, leaving it unchanged.

    Each entry is an example's keys and values, pooled to `slots` a layer and held in `cache_dtype`
    (16 bits by default). `anchor_bytes` of the budget hold the tokens of earlier tasks' examples,
    on which forgetting is measured as the memory learns.
    """

    def __init__(
        self,
        model: nn.Module,
        budget: int,
        *,
        slots: int = 16,
        anchor_bytes: int = 4096,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        check_count("budget", budget, 1)
        check_count("slots", slots, 2)
        check_count("anchor_bytes", anchor_bytes, 0)
        check_cache_dtype(cache_dtype)
        prefilled = check_architecture(model)
        self._model: Any = model
        self._budget, self._slots, self._anchor_bytes = budget, slots, anchor_bytes
        self._dtype = storage_type(decoder_of(model), cache_dtype)
        _, layers, _, length, _ = prefilled.keys.shape
        sample = pool(prefilled, [Example((0,) * length, ())], slots, self._dtype)
        self._entries = sample[torch.arange(0)]
        self._anchors: Anchors = []
        self._calibration = sample.retrieval.new_tensor([math.log(_TEMPERATURE)] + [0] * layers)
        fixed = anchor_bytes + self._calibration.nbytes
        self._capacity = (budget - fixed) // sample.nbytes
        if self._capacity < 1:
            raise FovealError(
                f"a budget of {budget} bytes holds no entry; raise it to at least "
                f"{fixed + sample.nbytes}, or lower slots"
            )
        self._identity = identify(model, 0.0, self._dtype)
        self._weights = weights_version(model), weights_sample(model)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def capacity(self) -> int:
        """The entries that the budget holds."""
        return self._capacity

    @property
    def nbytes(self) -> int:
        """The size of the entries, anchors and calibration. It never exceeds the budget."""
        anchors = sum(anchor_size(example) for task in self._anchors for example in task)
        return self._entries.nbytes + anchors + self._calibration.nbytes

    def learn(
        self,
        examples: Iterable[tuple[Tokens, Tokens]],
        *,
        steps: int = 8,
        batch_size: int = 8,
        retention: float = 1.0,
        diversity: float = 0.02,
        select: bool = True,
    ) -> None:
        """Learns one task from pairs of token ids: a prompt [tokens] and its answer [tokens].

        The new examples and the present entries compete for the budget over `steps` gradient steps
        on NLL(examples) + retention * NLL(anchors) - diversity * coverage. As many steps again fit
        the temperature and the gates to the winners. Without `select` or `steps`, the entries are a
        uniform sample of all examples so far, and every step goes to that fit.
        """
        check_count("steps", steps, 0)
        check_count("batch_size", batch_size, 1)
        _check_factor("retention", retention)
        _check_factor("diversity", diversity)
        task = checked_examples(examples, self._vocab_size)
        model = self._checked_replica()
        if any(weight.is_inference() for weight in model.parameters()):
            raise FovealError("learning needs gradients; create the model outside inference_mode")
        tasks = [*self._anchors, task]
        anchored = choose_anchors(tasks, self._anchor_bytes)
        guarded = {example for share in anchored for example in share}
        if retention and self._anchor_bytes and any(map(guarded.isdisjoint, tasks)):
            warnings.warn(
                f"anchor_bytes={self._anchor_bytes} holds no example of some task, so nothing "
                f"guards it against forgetting; an example takes 4 bytes a token, and 12 more",
                stacklevel=2,
            )
        unmixed = torch.autocast(self._model.device.type, enabled=False)
        with torch.inference_mode(False), torch.enable_grad(), unmixed:
            entries = self._candidates(model, task, batch_size)
            anchors = self._anchors if retention else []
            loss = Objective(model, task, anchors, retention, batch_size)
            calibration, remaining = self._calibration, 2 * steps
            if len(entries) > self._capacity and select and steps:
                kept, calibration = select_entries(
                    loss, entries, calibration, self._capacity, steps, diversity
                )
                entries, remaining = entries[kept], steps
            else:  # Digests order the entries as if at random, but alike in every call.
                entries = entries[entries.digests.argsort()[: self._capacity]]
            calibration = calibrate(loss, entries, calibration, remaining)
        self._entries, self._calibration, self._anchors = entries, calibration, anchored

    @contextmanager
    def recall(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Iterator[None]:
        """Weighs the entries for prompts [batch, tokens]; inside the block, the model sees them.

        It costs one pass over the prompts. Calls in the block may continue the prompts, and may
        repeat each row as `generate` does for beams and samples.
        """
        ids = checked_ids("input_ids", input_ids, 2, self._vocab_size).to(self._model.device)
        mask = _checked_mask(attention_mask, ids)
        model = self._checked_replica()
        block: AbstractContextManager[None] = nullcontext()
        if len(self):
            queries = retrieval_keys(final_states(model, ids, mask), mask)
            block = attending(self._model, self._entries.recalled(queries, self._calibration))
        with block:
            yield

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the memory whole or not at all. It can go on learning once loaded."""
        table, tokens = pack_anchors(self._anchors)
        settings = {
            "model": self._identity,
            "budget": self._budget,
            "slots": self._slots,
            "anchor_bytes": self._anchor_bytes,
        }
        tensors = {
            **vars(self._entries),
            "calibration": self._calibration,
            "anchors": table,
            "anchor_tokens": tokens,
        }
        tensorfile.write(Path(os.path.realpath(path)), EXAMPLES, settings, tensors, durable=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: nn.Module) -> "ExampleMemory":
        """Opens a saved memory, or says why it belongs to another model."""
        decoder = decoder_of(model)  # Outside the block, where its errors would count as damage.
        with tensorfile.read(Path(path), EXAMPLES) as file:
            entries = Entries(*(file[x.name].to(decoder.device) for x in fields(Entries)))
            dtype, saved = entries.keys.dtype, file.fields
            if reason := stored_difference(saved["model"], identify(model, 0.0, dtype), model):
                raise FovealError(f"{file.path} does not belong to this model: {reason}")
            options = {key: saved[key] for key in ("budget", "slots", "anchor_bytes")}
            memory = cls(model, **options, cache_dtype=dtype)
            memory._entries = Entries.join([memory._entries, entries])  # It checks the shapes.
            memory._calibration = (
                file["calibration"].view_as(memory._calibration).to(decoder.device)
            )
            memory._anchors = unpack_anchors(file["anchors"], file["anchor_tokens"])
            if len(memory) > memory.capacity or memory.nbytes > memory._budget:
                raise tensorfile.DamagedFileError(file.path, "it holds more than its budget")
        return memory

    @property
    def _vocab_size(self) -> int:
        return int(decoder_of(self._model).config.get_text_config().vocab_size)

    def _checked_replica(self) -> Any:
        model = ready_replica(self._model)
        if self._model.device != self._calibration.device:
            raise FovealError("the model was moved; save this memory and load it again")
        if (now := (weights_version(model), weights_sample(model))) != self._weights:
            if reason := difference(self._identity, identify(self._model, 0.0, self._dtype)):
                raise FovealError(f"this memory no longer belongs to its model: {reason}")
            self._weights = now
        return model

    def _candidates(self, model: Any, task: list[Example], batch_size: int) -> Entries:
        held = set(self._entries.digests.tolist())
        new = [example for example in task if example.digest not in held]
        batches = (new[start : start + batch_size] for start in range(0, len(new), batch_size))
        encoded = (encode(model, batch, self._slots, self._dtype) for batch in batches)
        return Entries.join([self._entries, *encoded])


def _checked_mask(attention_mask: Tensor | None, ids: Tensor) -> Tensor:
    mask = torch.ones_like(ids) if attention_mask is None else attention_mask
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise FovealError(f"attention_mask must be a tensor shaped as input_ids, {list(ids.shape)}")
    if not mask.any(-1).all():
        raise FovealError("attention_mask hides every token of a prompt")
    return mask.to(ids.device, torch.bool)


def _check_factor(name: str, value: float) -> None:
    if not isinstance(value, (float, Real)) or not 0 <= value < math.inf:
        raise FovealError(f"{name} must be a finite number of at least 0, not {value!r}")
