"""Everything about a model that shapes its cache, and nothing about where it was loaded from."""

import gc
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from foveal.errors import FovealError
from foveal.hf.packed.modules import FloatWeight, OffloadedExperts, PackedModule, weight_format
from foveal.hf.state import decoder_of
from foveal.host.digest import digest
from foveal.host.tensorfile import start_checksum
from foveal.ops.experts.file import FiledExperts
from foveal.ops.tensorfile import checksum, dtype_name

Identity = dict[str, Any]  # As JSON; docs/caches.md lists the fields.
# An attribute of a rot8 decoder: a function that loads its checkpoint again, with other weights.
RELOAD = "foveal_reload"

_IRRELEVANT = re.compile(
    r"_.*|output_(attentions|hidden_states|router_logits|scores|past)|.*_token_id"
    r"|.*drop(out)?|transformers[_.].*|architectures|dtype|use_cache"
    r"|return_dict|id2label|label2id|problem_type|initializer_range|tie_word_embeddings"
)
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def storage_type(decoder: Any, cache_dtype: torch.dtype | None) -> torch.dtype:
    return cache_dtype or (torch.bfloat16 if decoder.dtype == torch.bfloat16 else torch.float16)


def identify(model: nn.Module, threshold: float, cache_dtype: torch.dtype | None) -> Identity:
    """Reads every weight, which takes about as long as decoding a few tokens."""
    decoder = decoder_of(model)
    path = next(path for path, module in model.named_modules() if module is decoder)
    inner = dict(weights_of(decoder))
    outer = [x for name, x in weights_of(model) if path and not name.startswith(f"{path}.")]
    unique = {id(tensor): tensor for tensor in (*inner.values(), *outer)}
    sums = {key: _checksum(x) for key, x in unique.items()}
    tensors = {name: sums[id(tensor)] for name, tensor in inner.items()}
    adapters = _adapters(decoder)
    prefixes = tuple(f"{path}.{name}." for path, names, _ in adapters for name in names)
    adapted = {name: tensors.pop(name) for name in list(tensors) if name.startswith(prefixes)}
    config, defaults = _settings(decoder.config), _defaults(decoder.config)
    return {
        "model_type": decoder.config.model_type,
        "weight_format": weight_format(decoder),
        "threshold": threshold,
        "cache_dtype": dtype_name(storage_type(decoder, cache_dtype)),
        "adapters": digest([adapters, adapted]) if adapters else None,
        "tensors": tensors,
        "head": None if model is decoder else digest(sorted(sums[id(x)] for x in outer)),
        "rotary": dict(_rotary(decoder)),
        "config": config,
        "extras": [key for key in config if key not in defaults and config[key] is not None],
    }


def fingerprint(identity: Identity, config: Any) -> str:
    """A digest for a model as its checkpoint gave it, the same on any CPU."""
    return digest(fingerprint_fields(identity, config))


def fingerprint_fields(identity: Identity, config: Any) -> dict[str, Any]:
    """Leaves out settings that are at their defaults, as each release of transformers adds some."""
    defaults = _defaults(config)
    own = identity["config"].items()
    chosen = {key: value for key, value in own if value != defaults.get(key)}
    return {**identity, "rotary": None, "extras": None, "config": chosen}


def stored_difference(saved: Identity, ours: Identity, model: nn.Module) -> str | None:
    """As `difference`, but an unedited rot8 `model` takes what its checkpoint made in int8.

    That was the default, and so is what most stored files have. They know only checksums of the
    rounded weights, so telling takes two more loads of the checkpoint.
    """
    reload = vars(decoder_of(model)).get(RELOAD)
    if reload and saved["weight_format"] == "int8":

        def identity_in(weights: str) -> Identity:
            gc.collect()  # A model's modules refer to each other, and would keep its weights.
            with torch.random.fork_rng([]):
                other = identify(reload(weights), ours["threshold"], None)
            return other | {"cache_dtype": ours["cache_dtype"]}

        with suppress(FovealError):  # The checkpoint may be gone.
            if difference(identity_in("rot8"), ours) is None:
                ours = identity_in("int8")
    return difference(saved, ours)


def difference(saved: Identity, ours: Identity) -> str | None:
    """Why a cache that the `saved` model filled cannot serve ours, or None if it can."""
    for key, label in {"model_type": "architecture", "weight_format": "weight format"}.items():
        if saved[key] != ours[key]:
            return f"its {label} is {saved[key]}, not {ours[key]}"
    if saved["adapters"] != ours["adapters"]:
        return "it was made with another adapter, or with other adapters active"
    theirs, own = saved["tensors"], ours["tensors"]
    if changed := [name for name in {**own, **theirs} if theirs.get(name) != own.get(name)]:
        more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        return f"it was made with other weights: {changed[0]}{more}"
    if saved["head"] and ours["head"] and saved["head"] != ours["head"]:
        return "it was made with other weights outside the decoder, such as the output head"
    # Releases of transformers add and drop settings, so one that a side lacks counts only if the
    # other side's model does not normally have it.
    extras = {*saved["extras"], *ours["extras"]}
    for part in ("config", "rotary"):
        for key in sorted(extras | (saved[part].keys() & ours[part].keys())):
            was, now = saved[part].get(key), ours[part].get(key)
            if not _agree(was, now):
                label = "rotary settings" if part == "rotary" or "rope" in key else "settings"
                values = "" if isinstance(was, list) else f" was {was!r}, not {now!r}"
                return f"it was made with other {label}: {key}{values}"
    for key, label in {
        "threshold": "threshold",
        "cache_dtype": "storage type, cache_dtype,",
    }.items():
        if saved[key] != ours[key]:
            return f"its {label} is {saved[key]}, not {ours[key]}"
    return None


def _agree(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_agree, a, b))
    if isinstance(a, float) and isinstance(b, float):  # CPUs round powers differently.
        return repr(a) == repr(b) or math.isclose(a, b, rel_tol=1e-6)
    return bool(a == b)


def _settings(config: Any) -> dict[str, Any]:
    return dict(_flattened(json.loads(json.dumps(config.to_dict(), default=str))))


def _defaults(config: Any) -> dict[str, Any]:
    try:
        return _settings(type(config)())
    except Exception:  # Some configurations have no defaults.
        return {}


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if _IRRELEVANT.fullmatch(key):
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def weights_of(root: nn.Module) -> Iterator[tuple[str, Tensor | FiledExperts | FloatWeight]]:
    """The weights, without the buffers that are derived from the configuration."""
    for path, module in root.named_modules():
        if isinstance(module, PackedModule) and module.is_unrounded:
            # Saved caches know these as float32, however few bits they take in memory.
            yield from ((f"{path}.{name}", x) for name, x in module.float_weights().items())
            continue
        if isinstance(module, OffloadedExperts):  # Named as in memory, so that caches serve both.
            yield f"{path}.packed", module.filed
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and not is_derived(module, name):
                yield f"{path}.{name}".lstrip("."), tensor


def _checksum(weight: Tensor | FiledExperts | FloatWeight) -> str:
    if not isinstance(weight, FloatWeight):
        return checksum(weight) if isinstance(weight, Tensor) else weight.checksum
    running = start_checksum("float32", weight.shape)
    for piece in weight.pieces():
        running.update(piece.contiguous().numpy().data)
    return running.hexdigest()


def is_derived(module: nn.Module, name: str) -> bool:
    """Whether a module's tensor is a buffer that follows from the configuration."""
    return not name.startswith("packed") and name in module._non_persistent_buffers_set


def adapter_state(layer: nn.Module) -> str:
    """Which adapters one of PEFT's layers applies, and how."""
    return repr([getattr(layer, key, None) for key in _ADAPTER_STATE])


def _adapters(decoder: nn.Module) -> list[tuple[str, list[str], str]]:
    """For each of PEFT's layers: its path, the names of its adapters' parts, and their state."""
    return [
        (path, list(names), adapter_state(module))
        for path, module in decoder.named_modules()
        if (names := getattr(type(module), "adapter_layer_names", None))
    ]


def _rotary(decoder: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in decoder.named_modules():
        # These kinds change their frequencies as they run; the configuration speaks for them.
        if not re.search("dynamic|longrope", str(vars(module).get("rope_type"))):
            for name, value in (*module._buffers.items(), *vars(module).items()):
                if name.endswith(("inv_freq", "attention_scaling")) and value is not None:
                    yield f"{path}.{name}", torch.as_tensor(value).float().tolist()
