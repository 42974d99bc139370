"""The blocks of a loaded decoder, kept for as long as its modules stay as they were."""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from foveal.cache.index import IndexSpec
from foveal.hf.hooks.calls import OutputHook
from foveal.hf.native.describe import TABLES, Description, settings_of
from foveal.hf.state import EnabledState
from foveal.models.blueprint import Attention
from foveal.models.building.model import build_decoder
from foveal.models.config import UnsupportedError


class HookTables:
    """Tells quickly whether any of some modules has gained a hook, or a `forward` of its own."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._attributes = [vars(module) for module in modules]
        names = ("_forward_hooks", "_forward_pre_hooks")
        self._tables = [attributes[name] for attributes in self._attributes for name in names]
        self._tables += torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks

    def hooks(self) -> list[Any]:
        """All but those of transformers, which stay for good and idle unless a call asks."""
        hooks = (hook for table in filter(None, self._tables) for hook in table.values())
        found = [x for x in hooks if getattr(x, "__name__", "") != "output_capturing_hook"]
        return found + [own["forward"] for own in self._attributes if "forward" in own]


class Plan:
    """A decoder's C++ blocks, or the reason why it has none.

    The blocks point into the modules' own tensors, so they follow any change of values. After any
    other change, `is_current` is false and a new plan is needed.
    """

    def __init__(self, decoder: Any) -> None:
        self._decoder_children = decoder._modules
        children = {name: x for name, x in decoder.named_children() if name not in TABLES}
        rotary = children.pop("rotary_emb", None)
        modules = self._modules = [module for x in children.values() for module in x.modules()]
        self._hook_tables = HookTables([*modules, rotary] if rotary else modules)
        self._children = [module._modules for module in modules if module._modules]
        self._tensor_tables = [x for m in modules for x in (m._parameters, m._buffers) if x]
        self._settings = [(vars(m), name) for m in modules for name in settings_of(m)]
        scales = (name for name in vars(decoder) if name.endswith(("_multiplier", "_scale")))
        self._settings += [(vars(decoder), name) for name in scales]
        self._signature = self._sign(decoder)
        # Keeps the memory alive, for the blocks and so that no address in the signature recurs.
        self._alive = [tensor.detach() for tensor in self._tensors()]

        self._refusal: str | None = None  # With one, it has none of the attributes below.
        try:
            found = Description(decoder)
            self.config = found.config
            built = build_decoder(found.config, found.weights, found.suppliers)
            self.model, self.blueprint, self.caches = built
        except UnsupportedError as error:
            self._refusal = str(error)

    def is_current(self, decoder: Any) -> bool:
        """Whether the modules are unchanged. False for a replica, which has other hooks."""
        return decoder._modules is self._decoder_children and self._sign(decoder) == self._signature

    def obstacle(self, decoder: Any, state: EnabledState | None) -> str | None:
        """Why no call can run on the blocks for now."""
        if state is None:
            return "not every layer attends through the index"
        if not len(decoder.layers) == len(state.reasons) == decoder.config.num_hidden_layers:
            return "the number of layers has changed"
        if decoder.training:
            return "the model is in training mode"
        if self._refusal:
            return self._refusal
        for cache, reason in zip(self.caches, state.reasons, strict=True):
            if reason and isinstance(cache, IndexSpec):
                return f"a layer cannot attend through the index: {reason}"
        # Observers add output hooks, which the blocks stand in for.
        allowed = OutputHook if self.has_only_plain_attention else ()
        is_hooked = any(not isinstance(hook, allowed) for hook in self._hook_tables.hooks())
        return "a module has a hook" if is_hooked else None

    @cached_property
    def has_only_plain_attention(self) -> bool:
        """Whether each layer is a softmax over an index of its own, as observers expect."""
        return all(isinstance(cache, IndexSpec) for cache in self.caches) and not any(
            isinstance(block.mixer, Attention) and (block.mixer.sinks or block.mixer.softcap)
            for block in self.blueprint.blocks
        )

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in self._tensors())

    def _tensors(self) -> list[Tensor]:
        return [x for table in self._tensor_tables for x in table.values() if x is not None]

    def _sign(self, decoder: Any) -> tuple[Any, ...]:
        """All that the blocks were built from. It runs at every step, so it must be quick."""
        tensors = self._tensors()
        return (
            list(decoder._modules.values()),
            [item for item in vars(decoder.config).items() if not item[0].startswith("_")],
            list(chain.from_iterable(map(dict.values, self._children))),
            list(map(type, self._modules)),
            # A slice or a transpose of a weight can start at the same address.
            [list(map(read, tensors)) for read in (Tensor.data_ptr, Tensor.size, Tensor.stride)],
            [attributes.get(name) for attributes, name in self._settings],
        )


class PlanSlot:
    """Holds a decoder's plan. A copy starts empty, since its tensors have other addresses."""

    def __init__(self) -> None:
        self._plan: Plan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_plan": None}

    def current(self, decoder: Any) -> Plan:
        plan = self._plan
        if plan is None or not plan.is_current(decoder):
            plan = self._plan = Plan(decoder)
        return plan
