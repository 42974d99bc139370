"""Has transformers load a checkpoint in MXFP4 or FP8 with its tensors as they are stored.

On a CPU, its own quantizers would turn the whole model into 16-bit floats at once.
"""

import copy
from typing import Any

import torch
from torch import nn
from transformers import FineGrainedFP8Config, PreTrainedConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from foveal.errors import FovealError
from foveal.hf.packed.kinds import FP8_SCALES, is_gated_experts, matrix_values
from foveal.hf.packed.mxfp4 import StoredExperts
from foveal.hf.packed.quantize import targets

_FP8, _MXFP4 = "foveal_fp8", "foveal_mxfp4"  # In transformers' registry of quantizers.
_STACKS = ("gate_up_proj", "down_proj")
_BLOCK = 32  # Weights of MXFP4 that share an exponent.


def is_refused(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint is quantised in a way that cannot be opened."""
    return bool(getattr(config, "quantization_config", None)) and _method(config) is None


def keeping_stored(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config to give `from_pretrained`. The loaded model then goes to `settle`."""
    if method := _method(config):
        config = copy.deepcopy(config)
        # With `dequantize`, the loaded model forgets the quantisation, and is saved as floats.
        config.quantization_config = {"quant_method": method, "dequantize": True}
    return config


def settle(model: Any, float32: bool) -> None:
    """Leaves MXFP4 experts and FP8 matrices as stored for rounding, or makes them float32."""
    for path, module in list(model.named_modules()):
        if isinstance(module, _ExpertBlocks):
            model.set_submodule(path, module.experts(float32))
    is_fp8 = {
        module: path
        for path, module in model.named_modules()
        if type(module) is nn.Linear and module.weight.dtype == torch.float8_e4m3fn
    }
    rounded = {x.module for x in targets(model)} if is_fp8 and not float32 else set()
    for module, path in is_fp8.items():
        if FP8_SCALES not in vars(module):
            raise FovealError(f"the checkpoint lacks {path}.weight_scale_inv")
        if module not in rounded:
            module.weight = nn.Parameter(matrix_values(module))
            del vars(module)[FP8_SCALES]


def _method(config: PreTrainedConfig) -> str | None:
    settings = getattr(config, "quantization_config", None)
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method == "mxfp4" and config.model_type == "gpt_oss":
        return _MXFP4
    return _FP8 if method == "fp8" else None


@register_quantization_config(_FP8)
@register_quantization_config(_MXFP4)
class _Settings(FineGrainedFP8Config):
    """Only `quant_method` and `dequantize` count, since the tensors' shapes say the rest."""


@register_quantizer(_FP8)
class _Fp8Loader(FineGrainedFP8HfQuantizer):
    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Its parent asks for accelerate, which is not needed here."""

    def get_load_operations(self) -> dict[str, Any]:
        return {"dequantize": _KeepFp8}


class _KeepFp8(Fp8Dequantize):
    """Leaves a linear layer's weight in FP8, and its scales beside it. Its parent does the rest."""

    def convert(  # type: ignore[override]  # As its parent has it.
        self,
        input_dict: dict[str, Any],
        full_layer_name: str | None = None,
        model: nn.Module | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        if "weight" in input_dict and model is not None and full_layer_name is not None:
            module = model.get_submodule(full_layer_name.rpartition(".")[0])
            (weight,), (scales,) = input_dict["weight"], input_dict.get("weight_scale_inv", [None])
            if type(module) is nn.Linear and weight.dtype == torch.float8_e4m3fn:
                if scales is None:
                    return {full_layer_name: weight}  # `settle` names the fault.
                grid = torch.atleast_2d(scales)
                if grid.is_floating_point() and _tiles(grid.shape, weight.shape):
                    vars(module)[FP8_SCALES] = grid.to(torch.float32, copy=True)
                    return {full_layer_name: weight}
        return super().convert(input_dict, full_layer_name, model, **kwargs)


def _tiles(grid: torch.Size, shape: torch.Size) -> bool:
    return len(grid) == len(shape) and not any(a % b for a, b in zip(shape, grid, strict=True))


@register_quantizer(_MXFP4)
class _Mxfp4Loader(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for path, module in list(model.named_modules()):
            if is_gated_experts(module):
                model.set_submodule(path, _ExpertBlocks(module))


class _ExpertBlocks(nn.Module):
    """Has a place for each of the tensors that the checkpoint holds of a layer's experts."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        vars(self)["blank"] = module  # Not a child, whose weights transformers would look for.
        for name in _STACKS:
            count, inputs, outputs = module.get_parameter(name).shape
            if inputs % _BLOCK:
                raise FovealError(f"MXFP4 takes rows of a multiple of {_BLOCK}, not of {inputs}")
            shape = count, outputs, inputs // _BLOCK
            blocks = torch.empty(*shape, _BLOCK // 2, dtype=torch.uint8)
            self.register_buffer(f"{name}_blocks", blocks)
            self.register_buffer(f"{name}_scales", torch.empty(shape, dtype=torch.uint8))
            self.register_parameter(f"{name}_bias", module.get_parameter(f"{name}_bias"))

    def experts(self, float32: bool) -> nn.Module:
        module: nn.Module = vars(self)["blank"]
        for name, tensor in self.named_buffers():  # transformers has checked only their shapes.
            if tensor.dtype != torch.uint8:
                raise FovealError(f"{name} is {tensor.dtype}, not bytes")
        for name, bias in self.named_parameters():
            setattr(module, name, bias)
        gate_up, down = (
            (self.get_buffer(f"{name}_blocks"), self.get_buffer(f"{name}_scales"))
            for name in _STACKS
        )
        stored = StoredExperts(module, gate_up, down)
        if not float32:
            return stored.eval()
        for name, weight in stored.float_weights().items():
            setattr(module, name, nn.Parameter(weight.whole()))
        return module.eval()
