"""Reads a transformers model as the plain config and the named weights that blocks are built from.

Whatever the blocks would not reproduce raises `UnsupportedError`. To find edits, it compares the
modules with those of a blank model of the same config. Builders check the shapes.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING

from foveal.hf.hooks.slots import Slot
from foveal.hf.native.config import resolve_config, resolve_rope, rope_kinds
from foveal.hf.native.head import NativeHead
from foveal.hf.native.options import why_options_refuse
from foveal.hf.packed.kinds import activation_of, is_scaled_table
from foveal.hf.packed.modules import (
    OffloadedExperts,
    PackedEmbedding,
    PackedExperts,
    PackedLinear,
    PackedScaledEmbedding,
)
from foveal.host.weights import ROUNDED_FORMATS, Weight
from foveal.models import converted
from foveal.models.activation import Activation
from foveal.models.blueprint import MLP_PARTS
from foveal.models.building.feed_forward import INTERLEAVED
from foveal.models.building.scope import Supplier
from foveal.models.config import UnsupportedError
from foveal.models.families import FAMILIES
from foveal.ops.packed import PackedMatrix, quantize

TABLES = ("embed_tokens", "embed_tokens_per_layer")  # A decoder's children that take token ids.


def is_native_family(decoder: Any) -> bool:
    """Whether it is of the class that transformers gives a native family's config."""
    kind, config = type(decoder), decoder.config
    if config.model_type not in FAMILIES or type(config) not in MODEL_MAPPING:
        return False
    expected: Any = MODEL_MAPPING[type(config)]
    return (kind.__module__, kind.__name__) == (expected.__module__, expected.__name__)


def settings_of(module: nn.Module) -> list[str]:
    """The names of the plain attributes that a module computes with."""
    if isinstance(module, nn.Dropout | nn.Linear | PackedLinear):
        return []
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | tuple | None)
        and not (name.startswith("_") or name == "training" or "dropout" in name)
    ]


class Description:
    """A decoder without its tables. Its weights are views that keep their tensors alive."""

    def __init__(self, decoder: Any) -> None:
        self.config = resolve_config(decoder.config)
        if not is_native_family(decoder):
            raise UnsupportedError(f"{type(decoder).__name__} is not its family's decoder")
        if reason := why_options_refuse(decoder):
            raise UnsupportedError(reason)
        self.weights: dict[str, Weight] = {}
        self.suppliers: dict[str, Supplier] = {}
        self._views: dict[tuple[str, tuple[int, ...], int], Weight] = {}

        config = copy.deepcopy(decoder.config)
        config._attn_implementation = "eager"
        kind: Any = MODEL_MAPPING[type(config)]
        with torch.device("meta"):
            self._blank = kind(config)
        if len(decoder.layers) != len(self._blank.layers):
            raise UnsupportedError("the number of layers has changed")
        scales = [name for name in vars(self._blank) if name.endswith(("_multiplier", "_scale"))]
        _check_settings("model", decoder, self._blank, scales)
        for name, blank in self._blank.named_children():
            if name == "rotary_emb":
                _check_class(f"model.{name}", decoder.rotary_emb, blank)
            elif name not in TABLES:
                self._add_tree(f"model.{name}", getattr(decoder, name), blank)
        self.config["ropes"] = {name: resolve_rope(decoder, name) for name in rope_kinds(decoder)}

    def add_ends(self, decoder: Any, head: nn.Module) -> None:
        """Adds the tables and the output head."""
        for name in TABLES:
            if (blank := getattr(self._blank, name, None)) is not None:
                table = getattr(decoder, name)
                if getattr(table, "max_norm", None) is not None:
                    raise UnsupportedError(f"model.{name} limits the norm of its rows")
                scale = getattr(blank, "scalar_embed_scale", 1.0)
                if float(getattr(table, "embed_scale", 1.0)) != torch.tensor(scale).item():
                    raise UnsupportedError(f"model.{name} does not scale its rows by {scale:g}")
                packed = PackedScaledEmbedding if is_scaled_table(blank) else PackedEmbedding
                self._add_matrix(f"model.{name}", table, type(blank), packed)
        self._add_matrix("lm_head", head, nn.Linear, PackedLinear)

    def _add_tree(self, path: str, module: Any, blank: nn.Module) -> None:
        """A child that the blank module lacks is left out, since no parent would call it."""
        if type(blank) is nn.Linear:
            self._add_matrix(path, module, nn.Linear, PackedLinear)
        elif isinstance(module, Slot):
            self._add_slot(path, module, blank)
        elif path.endswith(".experts") and type(module) in (PackedExperts, OffloadedExperts):
            self._add_packed_experts(path, module, blank)
        else:
            _check_class(path, module, blank)
            _check_settings(path, module, blank, settings_of(blank))
            if path.endswith(".experts"):
                if "act_fn" not in blank._modules:  # A child is checked below, like any other.
                    _check_activation(path, activation_of(module), blank)
                self._add_float_experts(path, module)
            else:
                self._add_tensors(path, module, [*blank._parameters, *blank._buffers])
            for name, child in blank.named_children():
                self._add_tree(f"{path}.{name}", module._modules.get(name), child)

    def _add_slot(self, path: str, slot: Slot, blank: nn.Module) -> None:
        mixer, heads, tensors = slot.native_parts()
        self.config.setdefault(converted.FIELD, []).append(mixer)
        if heads.scale != blank.scaling:
            raise UnsupportedError(f"{path} scales its scores otherwise than the config says")
        for name, child in blank.named_children():
            self._add_tree(f"{path}.{name}", heads._modules.get(name), child)
        own = self.weights[f"{path}.q_proj.weight"].format
        for name, tensor in tensors.items():
            weight: Tensor | PackedMatrix = tensor.detach()
            # In floats, an added projection would take longer to read than the four others.
            if name.endswith("_proj.weight") and own != "float32":
                weight = quantize(tensor.detach(), own if own in ROUNDED_FORMATS else "rot8")
            self._add_weight(f"{path}.{name}", weight)

    def _add_matrix(self, path: str, module: Any, plain: type, packed: type) -> None:
        kind = type(module)
        if kind is packed:
            self._add_weight(f"{path}.weight", module.matrix)
        elif kind is not plain and kind.__bases__ != (NativeHead, plain):
            raise UnsupportedError(f"{path} is a {kind.__module__}.{kind.__name__}")
        self._add_tensors(path, module, ["weight", "bias"])

    def _add_packed_experts(
        self, path: str, module: PackedExperts | OffloadedExperts, blank: nn.Module
    ) -> None:
        _check_activation(path, module.layout.activation, blank)
        if module.layout.hidden_size != self.config["hidden_size"]:
            raise UnsupportedError(f"{path} has other sizes than the config says")
        if isinstance(module, OffloadedExperts):
            experts = module.layout.describe(module.biases)
            self.suppliers[path] = Supplier(experts, module.supplier())
            return
        for number, matrices in enumerate(module.experts):
            for part, matrix in zip(MLP_PARTS, matrices, strict=True):
                self._add_weight(f"{path}.{number}.{part}.weight", matrix)
                if matrix.bias is not None:
                    self._add_weight(f"{path}.{number}.{part}.bias", matrix.bias)

    def _add_float_experts(self, path: str, module: Any) -> None:
        gate_up, down = module.gate_up_proj.detach(), module.down_proj.detach()
        if module.is_transposed:  # As `lay_out_rows` has left them.
            stacks = {
                f"{INTERLEAVED}.weight": gate_up.mT,
                f"{INTERLEAVED}.bias": module.gate_up_proj_bias.detach(),
                "down_proj.weight": down.mT,
                "down_proj.bias": module.down_proj_bias.detach(),
            }
        else:
            matrices = *gate_up.chunk(2, 1), down
            stacks = {f"{part}.weight": x for part, x in zip(MLP_PARTS, matrices, strict=True)}
        for name, stack in stacks.items():
            for number, tensor in enumerate(stack):
                self._add_weight(f"{path}.{number}.{name}", tensor)

    def _add_tensors(self, path: str, module: nn.Module, names: list[str]) -> None:
        for name in names:
            if (tensor := module._parameters.get(name, module._buffers.get(name))) is not None:
                self._add_weight(f"{path}.{name}", tensor)
            elif vars(module).get(name) is not None:
                raise UnsupportedError(f"{path}.{name} is not a parameter")

    def _add_weight(self, name: str, weight: Tensor | PackedMatrix) -> None:
        if isinstance(weight, PackedMatrix):
            tensor, kind, dtype = weight.data, weight.format, torch.uint8
            shape: tuple[int, ...] = (weight.outputs, weight.inputs)
        else:
            tensor, kind, dtype, shape = weight, "float32", torch.float32, tuple(weight.shape)
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise UnsupportedError(f"{name} is not a plain dense tensor")
        if tensor.dtype != dtype or not tensor.is_cpu:
            raise UnsupportedError(f"{name} is {tensor.dtype} on {tensor.device}")
        if not tensor.is_contiguous() or tensor.numel() == 0 or tensor.data_ptr() % 4:
            raise UnsupportedError(f"{name} is empty, misaligned or has gaps")
        data = tensor.detach().numpy()  # Packed experts hold even a float32 matrix as bytes.
        view = Weight(kind, shape, data.view("float32") if kind == "float32" else data)
        self.weights[name] = self._views.setdefault((kind, shape, tensor.data_ptr()), view)


def lay_out_rows(decoder: nn.Module) -> None:
    """Changes the strides of [experts, inputs, outputs] parameters, for kernels that read rows."""
    for module in decoder.modules():
        if getattr(module, "is_transposed", False):
            for parameter in module.parameters(recurse=False):
                if parameter.ndim == 3:
                    parameter.data = parameter.data.mT.contiguous().mT


def _check_class(path: str, module: Any, blank: nn.Module) -> None:
    if type(module) is not type(blank):
        raise UnsupportedError(
            f"{type(module).__name__} stands in place of {type(blank).__name__} in {path}"
        )


def _check_activation(path: str, activation: Activation | None, blank: nn.Module) -> None:
    if activation != activation_of(blank):
        raise UnsupportedError(f"{path} has another activation than the config says")


def _check_settings(path: str, module: nn.Module, blank: nn.Module, names: list[str]) -> None:
    for name in names:
        if (own := getattr(module, name, None)) != (expected := vars(blank)[name]):
            raise UnsupportedError(f"{path}.{name} is {own!r}, but the config says {expected!r}")
