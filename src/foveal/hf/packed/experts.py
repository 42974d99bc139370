"""Moves a model's experts to a file, and gives their layers one store."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from foveal.errors import FovealError
from foveal.hf.native.bridge import why_not_fused
from foveal.hf.packed.kinds import expert_biases, is_gated_experts
from foveal.hf.packed.modules import GatedExperts, OffloadedExperts, PackedExperts
from foveal.hf.packed.mxfp4 import StoredExperts
from foveal.hf.packed.quantize import pack_experts, rounded_layout
from foveal.hf.state import decoder_of
from foveal.host.memory import MappedFiles
from foveal.host.weights import ROUNDED_FORMATS
from foveal.ops.arrays import allocate
from foveal.ops.experts.file import ExpertWriter, FiledExperts
from foveal.ops.experts.slots import Policy
from foveal.ops.experts.store import ExpertStore
from foveal.ops.packed import ExpertLayout
from foveal.settings import cache_root, parse_size


@dataclass(frozen=True)
class Offload:
    budget: int | str  # Bytes, a size such as "300MB" or a share such as "25%".
    policy: Callable[[int, int], Policy]  # From the numbers of layers, and of experts in each.


def move_experts(model: nn.Module, offload: Offload, loading: str = "") -> ExpertStore:
    """Writes the model's packed experts to a file, and replaces them with modules that read it.

    Experts that already have a file keep it. If anything fails, the model is left as it was.

    loading: the label of a model that is still loading. If it is one of `ROUNDED_FORMATS`, float
        experts are rounded and moved too.
    """
    decoder = decoder_of(model)
    found: dict[str, Any] = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, GatedExperts)
        or (loading in ROUNDED_FORMATS and is_gated_experts(module))
    }
    if not found:
        raise FovealError(
            f"this {decoder.config.model_type} model has no packed experts to offload; it must be "
            f"a mixture of gated experts, opened by foveal.load with any weights but 'float32'"
        )
    layouts = [_layout(module, loading) for module in found.values()]
    capacity = _capacity(offload.budget, layouts)
    policy = offload.policy(len(layouts), max(layout.count for layout in layouts))
    store = ExpertStore(_filed(list(found.values()), loading), capacity, policy)
    for layer, (path, module) in enumerate(found.items()):
        biases = module.biases if isinstance(module, GatedExperts) else expert_biases(module)
        offloaded = OffloadedExperts(store, layer, biases, loading or module.label)
        model.set_submodule(path, offloaded.train(module.training))
    why_not_fused(decoder, None)  # Renews the native layers' plan, which holds the old weights.
    return store


def _layout(module: Any, format: str) -> ExpertLayout:
    return module.layout if isinstance(module, GatedExperts) else rounded_layout(module, format)


def _capacity(budget: object, layouts: list[ExpertLayout]) -> int:
    """How many experts fit."""
    slot = max(layout.expert_bytes for layout in layouts)
    count = sum(layout.count for layout in layouts)
    share = re.fullmatch(r"(\d{1,3}(?:\.\d{1,9})?) *%", budget) if isinstance(budget, str) else None
    if share and Fraction(share[1]) <= 100:
        total = sum(layout.count * layout.expert_bytes for layout in layouts)
        size = int(Fraction(share[1]) * total / 100)
    elif isinstance(budget, str) and "%" not in budget:
        size = parse_size("the experts' budget", budget)
    elif type(budget) is int and budget >= 0:
        size = budget
    else:
        raise FovealError(
            f"the experts' budget takes bytes, a size such as '300MB' or a share up to '100%', "
            f"not {budget!r}"
        )
    if size < slot:
        raise FovealError(
            f"a budget of {size:,} bytes holds no expert; it must be at least {slot:,} bytes"
        )
    return min(size // slot, count)


def _filed(modules: list[Any], format: str) -> list[FiledExperts]:
    writer, files, filed = None, MappedFiles(), []
    for module in modules:
        if isinstance(module, OffloadedExperts):
            filed.append(module.filed)
            continue
        writer, layout = writer or ExpertWriter(cache_root()), _layout(module, format)
        if isinstance(module, StoredExperts):
            module = module.in_memory(module.label)
        elif not isinstance(module, PackedExperts):
            room = allocate((layout.count * layout.expert_bytes,), torch.uint8)
            module = pack_experts(module, format, room, files)
        filed.append(writer.add(module.packed.cpu(), layout))
    return filed
