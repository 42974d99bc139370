"""Replaces a model's weights with int8 ones, a tensor at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D

from foveal.hf.packed.modules import PackedExperts, forget_ties, packed_module
from foveal.host.memory import MappedFiles, allocate_pieces
from foveal.host.weights import packed_bytes
from foveal.ops.packed import ExpertLayout, PackedMatrix, quantize

# These read `lm_head.weight` in every call, as Mamba layers read `dt_proj.weight`. That would
# unpack a packed matrix each time.
_READ_THEIR_HEAD = ("mamba", "mamba2", "falcon_mamba", "xlstm")


class Target(NamedTuple):
    """A module to be packed. `weight` is its matrix, or the `down_proj` of a stack of experts."""

    path: str
    module: Any
    weight: Tensor


def quantize_model(model: Any, on_progress: Callable[[int, int], None] | None = None) -> None:
    """Replaces the model's `targets` with int8 modules. Tied weights stay tied.

    on_progress: called after each module, with the packed bytes so far and their total
    """
    waiting = targets(model)
    # Experts lie apart from the rest, so that offloading them gives their memory back.
    pieces = allocate_pieces({id(w): _packed_bytes(m, w) for _, m, w in waiting if w.ndim == 2})
    pieces |= allocate_pieces({id(w): _packed_bytes(m, w) for _, m, w in waiting if w.ndim == 3})
    # Each piece becomes a storage of its own, or pickle would write the whole region for each.
    free = {key: torch.from_numpy(piece) for key, piece in pieces.items()}
    files = MappedFiles()
    done: dict[int, PackedMatrix] = {}
    packed: dict[int, int] = {}
    total = sum(room.nbytes for room in free.values())
    while waiting:  # Popped, so that each original is freed as soon as it is replaced.
        path, module, weight = waiting.pop()
        key = id(weight)
        if weight.ndim == 3:
            model.set_submodule(path, quantize_experts(module, free[key], files).eval())
        else:
            if key not in done:
                done[key] = quantize(weight.T if type(module) is Conv1D else weight, free[key])
                files.release(weight.data_ptr(), weight.nbytes)
            model.set_submodule(path, packed_module(module, done[key], "int8"))
        packed[key] = free[key].nbytes
        if on_progress is not None:
            on_progress(sum(packed.values()), total)
    forget_ties(model)


def targets(model: Any) -> list[Target]:
    """The linear layers, the head, the token embedding and the gated experts.

    Routers, and the gates that a conversion adds, keep their floats: they are small, and rounding
    them would flip close choices.
    """
    embedding, _ = ends = model.get_input_embeddings(), model.get_output_embeddings()
    # transformers reads a model's device and type from a parameter, so one must remain.
    has_vectors = any(parameter.ndim <= 1 for parameter in model.parameters())
    found = []
    for path, module in model.named_modules():
        is_added = ".self_attn.layer." in path and ".heads." not in path
        is_router = "gate" in path.split(".") or "router" in path or is_added
        if path.rpartition(".")[2] == "dt_proj":
            continue
        if module in ends and model.config.model_type in _READ_THEIR_HEAD:
            continue
        if is_gated_experts(module):
            found.append(Target(path, module, module.down_proj))
        elif is_plain_matrix(module):
            is_table = type(module) is nn.Embedding
            if (module is embedding and has_vectors) if is_table else not is_router:
                found.append(Target(path, module, module.weight))
    return found


def is_plain_matrix(module: nn.Module) -> bool:
    """Whether it only multiplies by its weight or looks rows up, as a packed module would."""
    is_table = type(module) is nn.Embedding and module.max_norm is None
    return is_table or type(module) in (nn.Linear, Conv1D)


def is_gated_experts(module: nn.Module) -> bool:
    """Whether it is transformers' usual stack of SiLU-gated experts, with nothing added."""
    activation = getattr(module, "act_fn", None)
    is_silu = type(activation).__name__ in ("SiLU", "SiLUActivation")
    return (
        {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and getattr(type(module), "_apply_gate", None) is _default_apply_gate
        and getattr(module, "is_concatenated", True)
        and not getattr(module, "is_transposed", True)
        and is_silu
    )


def _packed_bytes(module: nn.Module, weight: Tensor) -> int:
    if weight.ndim == 3:
        return len(weight) * ExpertLayout(*weight.shape).expert_bytes
    return packed_bytes("int8", (weight.T if type(module) is Conv1D else weight).shape)


def quantize_experts(module: Any, room: Tensor, files: MappedFiles) -> PackedExperts:
    """room: uint8 [experts * the bytes of each]"""
    layout = ExpertLayout(*module.down_proj.shape)
    experts = PackedExperts(room.view(layout.count, -1), layout, "int8")
    for matrices, gate_up, down in zip(
        experts.experts, module.gate_up_proj, module.down_proj, strict=True
    ):
        for matrix, weight in zip(matrices, (*gate_up.chunk(2), down), strict=True):
            quantize(weight, matrix.data)
    for weight in (module.gate_up_proj, module.down_proj):
        files.release(weight.data_ptr(), weight.nbytes)
    return experts
