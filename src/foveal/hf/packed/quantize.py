"""Replaces a model's weights with 8-bit ones, a tensor at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveal.hf.packed.kinds import (
    activation_of,
    expert_biases,
    expert_layout,
    expert_stacks,
    is_gated_experts,
    is_plain_matrix,
    is_scaled_table,
    matrix_values,
    stored_matrix,
)
from foveal.hf.packed.modules import PackedExperts, forget_ties, packed_module
from foveal.host.memory import MappedFiles, allocate_pieces
from foveal.host.weights import ROUNDED_FORMATS, packed_bytes
from foveal.models.activation import SILU
from foveal.ops.packed import ExpertLayout, PackedMatrix, quantize
from foveal.ops.tensorfile import dtype_name

_COPIED_BYTES = 64 << 20  # A table is copied in such parts, each then dropped from its file's map.
# These read `lm_head.weight` in every call, as Mamba layers read `dt_proj.weight`. That would
# unpack a packed matrix each time.
_READ_THEIR_HEAD = ("mamba", "mamba2", "falcon_mamba", "xlstm")


class Target(NamedTuple):
    """A module to be packed. `weight` is its matrix, or the `down_proj` of a stack of experts."""

    path: str
    module: Any
    weight: Tensor


def quantize_model(
    model: Any,
    format: str,
    on_progress: Callable[[int, int], None] | None = None,
    waiting: list[Target] | None = None,
    label: str | None = None,
) -> None:
    """Replaces modules with packed ones. Tied weights stay tied.

    format: one of `ROUNDED_FORMATS`
    on_progress: called after each module, with the packed bytes so far and their total
    waiting: some of the model's `targets`, in place of all. It is emptied.
    label: of the whole model's weights, if it is not `format`
    """
    waiting = targets(model) if waiting is None else waiting
    waiting[:] = [
        x for x in waiting if x.weight.ndim == 3 or _format(x.module, format) != "float32"
    ]
    sizes = [(_key(x, format), x.weight.ndim, _packed_bytes(x, format)) for x in waiting]
    # Experts lie apart from the rest, so that offloading them gives their memory back.
    pieces = allocate_pieces({key: size for key, ndim, size in sizes if ndim == 2})
    pieces |= allocate_pieces({key: size for key, ndim, size in sizes if ndim == 3})
    # Each piece becomes a storage of its own, or pickle would write the whole region for each.
    free = {key: torch.from_numpy(piece) for key, piece in pieces.items()}
    files = MappedFiles()
    done: dict[tuple[int, str], PackedMatrix] = {}
    packed: dict[tuple[int, str], int] = {}
    total = sum(room.nbytes for room in free.values())
    while waiting:  # Popped, so that each original is freed as soon as it is replaced.
        path, module, weight = target = waiting.pop()
        key = _key(target, format)
        if weight.ndim == 3:
            model.set_submodule(path, pack_experts(module, format, free[key], files).eval())
        else:
            if key not in done:
                done[key] = _pack_matrix(module, _format(module, format), free[key], files)
            model.set_submodule(path, packed_module(module, done[key], label or format))
        packed[key] = free[key].nbytes
        if on_progress is not None:
            on_progress(sum(packed.values()), total)
    forget_ties(model)


def targets(model: Any) -> list[Target]:
    """The linear layers, the head, the tables of tokens and the gated experts.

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
            takes_tokens = module is embedding or is_scaled_table(module)
            if takes_tokens and has_vectors if isinstance(module, nn.Embedding) else not is_router:
                found.append(Target(path, module, module.weight))
    return found


def rounded_layout(module: nn.Module, format: str) -> ExpertLayout:
    """Of gated experts in a model of that format."""
    return expert_layout(module, [_format(module, format)] * 3)


def pack_experts(module: Any, format: str, room: Tensor, files: MappedFiles) -> PackedExperts:
    """room: uint8 [experts * the bytes of each in `rounded_layout`]"""
    layout = rounded_layout(module, format)
    experts = PackedExperts(room.view(layout.count, -1), layout, expert_biases(module), format)
    for matrices, *weights in zip(experts.experts, *expert_stacks(module), strict=True):
        for matrix, weight in zip(matrices, weights, strict=True):
            if matrix.format == format:
                quantize(weight, format, matrix.data)
            else:
                matrix.data.view(weight.dtype).view(weight.shape).copy_(weight)
    for weight in (module.gate_up_proj, module.down_proj):
        files.release(weight.data_ptr(), weight.nbytes)
    return experts


def _format(module: Any, format: str) -> str:
    """What a target becomes in a model of that format.

    Saved caches hold checksums of the weights, so the set that a format rounds must never change.
    int8 leaves out scaled tables, and all experts but those whose `act_fn` is a SiLU module.
    """
    if format != "int8":
        return format
    if not is_gated_experts(module):
        return dtype_name(module.weight.dtype) if is_scaled_table(module) else "int8"
    if activation_of(module) == SILU and isinstance(module.act_fn, nn.Module):
        return "int8"
    return dtype_name(module.down_proj.dtype)


def _key(target: Target, format: str) -> tuple[int, str]:
    return id(target.weight), _format(target.module, format)


def _packed_bytes(target: Target, format: str) -> int:
    if target.weight.ndim == 3:
        return len(target.weight) * rounded_layout(target.module, format).expert_bytes
    return packed_bytes(_format(target.module, format), stored_matrix(target.module).shape)


def _pack_matrix(module: Any, format: str, room: Tensor, files: MappedFiles) -> PackedMatrix:
    weight = stored_matrix(module)
    if format in ROUNDED_FORMATS:
        quantize(matrix_values(module), format, room)
    else:
        source = weight.flatten().view(torch.uint8)
        for part, out in zip(source.split(_COPIED_BYTES), room.split(_COPIED_BYTES), strict=True):
            out.copy_(part)
            files.release(part.data_ptr(), part.nbytes)
    files.release(weight.data_ptr(), weight.nbytes)
    return PackedMatrix(room, weight.shape[0], weight.shape[1], format)
