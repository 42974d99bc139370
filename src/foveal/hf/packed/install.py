"""Puts weights that are already packed into a transformers model, and reads them back."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from foveal.errors import FovealError
from foveal.hf.packed.modules import (
    PackedEmbedding,
    PackedExperts,
    PackedLinear,
    forget_ties,
    packed_module,
)
from foveal.hf.packed.quantize import is_gated_experts, is_plain_matrix
from foveal.host.weights import Weight
from foveal.models.blueprint import MLP_PARTS
from foveal.ops.arrays import allocate
from foveal.ops.packed import ExpertLayout, PackedMatrix

_EXPERT = re.compile(rf"(.+\.experts)\.(\d+)\.({'|'.join(MLP_PARTS)})\.weight")


def install_weights(model: Any, weights: Mapping[str, Weight], label: str) -> None:
    """Replaces the named tensors of a model, which may be on the meta device. The others stay.

    A linear layer, an embedding or a stack of experts becomes a module that holds the packed bytes.
    Any other module, and any that is given float32, gets a float32 tensor. Only experts are copied.

    weights: by transformers' names, with matrices as [outputs, inputs]. Each expert is an MLP of
        its own, such as "...experts.3.up_proj.weight", and a layer's experts come in one call.
        Tied weights are one object.
    label: what `weight_format` says of the model, if any module is packed
    """
    experts: dict[str, dict[tuple[int, str], Weight]] = defaultdict(dict)
    matrices: dict[Weight, PackedMatrix] = {}
    parameters: dict[Weight, nn.Parameter] = {}
    for name, weight in weights.items():
        match = _EXPERT.fullmatch(name)
        if match and is_gated_experts(_find(model, match[1])):
            experts[match[1]][int(match[2]), match[3]] = weight
            continue
        path, _, key = name.rpartition(".")
        module, old = _find(model, path), _find(model, name)
        is_transposed = type(module) is Conv1D and key == "weight"
        shape = tuple((old.T if is_transposed else old).shape)
        _check_shape(name, weight, shape)
        if weight.format != "float32" and key == "weight" and is_plain_matrix(module):
            if weight not in matrices:
                matrices[weight] = PackedMatrix(_tensor(weight), shape[0], shape[1], weight.format)
            model.set_submodule(path, packed_module(module, matrices[weight], label))
        elif is_transposed:
            module.weight = _parameter(_floats(weight).T.contiguous())
        else:
            if weight not in parameters:
                parameters[weight] = _parameter(_floats(weight))
            new = parameters[weight]
            setattr(module, key, new if isinstance(old, nn.Parameter) else new.data)
    for path, given in experts.items():
        _install_experts(model, path, given, label)
    if matrices:
        forget_ties(model)


def packed_weights(model: nn.Module) -> dict[str, Weight]:
    """Views of the packed matrices that are in memory, as `install_weights` takes them."""
    matrices = {}
    for path, module in model.named_modules():
        if isinstance(module, PackedLinear | PackedEmbedding):
            matrices[path] = module.matrix
        elif isinstance(module, PackedExperts):
            for number, expert in enumerate(module.experts):
                for part, matrix in zip(MLP_PARTS, expert, strict=True):
                    matrices[f"{path}.{number}.{part}"] = matrix
    views = {
        x.data.data_ptr(): Weight(x.format, (x.outputs, x.inputs), x.data.numpy())
        for x in matrices.values()
    }
    return {f"{path}.weight": views[x.data.data_ptr()] for path, x in matrices.items()}


def _install_experts(
    model: nn.Module, path: str, given: dict[tuple[int, str], Weight], label: str
) -> None:
    module = _find(model, path)
    count, hidden_size, intermediate_size = module.down_proj.shape
    if wrong := given.keys() ^ {(number, part) for number in range(count) for part in MLP_PARTS}:
        number, part = min(wrong)
        fault = "is missing" if number < count else "is one too many"
        raise FovealError(f"{path} has {count} experts, and {number}.{part} {fault}")
    formats = tuple(given[0, part].format for part in MLP_PARTS)
    layout = ExpertLayout(count, hidden_size, intermediate_size, formats)
    for (number, part), weight in given.items():
        name, kind = f"{path}.{number}.{part}", MLP_PARTS.index(part)
        _check_shape(f"{name}.weight", weight, layout.shapes[kind])
        if weight.format != formats[kind]:
            raise FovealError(f"{path}.0.{part} is {formats[kind]}, but {name} is {weight.format}")

    if set(formats) == {"float32"}:
        gate, up, down = (
            torch.stack([_floats(given[number, part]) for number in range(count)])
            for part in MLP_PARTS
        )
        module.gate_up_proj = _parameter(torch.cat([gate, up], 1))
        module.down_proj = _parameter(down)
        return
    packed = PackedExperts(allocate((count, layout.expert_bytes), torch.uint8), layout, label)
    for number, matrices in enumerate(packed.experts):
        for part, matrix in zip(MLP_PARTS, matrices, strict=True):
            matrix.data.numpy()[:] = given[number, part].data.reshape(-1).view(np.uint8)
    model.set_submodule(path, packed.eval())


def _find(model: nn.Module, name: str) -> Any:
    found: Any = model
    for part in filter(None, name.split(".")):
        if (found := getattr(found, part, None)) is None:
            raise FovealError(f"a {type(model).__name__} of this config has no {name}")
    return found


def _check_shape(name: str, weight: Weight, shape: tuple[int, ...]) -> None:
    if tuple(weight.shape) != shape:
        raise FovealError(f"{name} is {list(weight.shape)}, but the config says {list(shape)}")


def _tensor(weight: Weight) -> Tensor:
    """Flat. PyTorch has no read-only tensors, so such data is copied."""
    data = weight.data.reshape(-1)
    if data.flags.writeable:
        return torch.from_numpy(data)
    copy = allocate(data.shape, torch.float32 if weight.format == "float32" else torch.uint8)
    copy.numpy()[:] = data
    return copy


def _floats(weight: Weight) -> Tensor:
    if weight.format == "float32":
        return _tensor(weight).view(weight.shape)
    return torch.from_numpy(weight.rows())


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
