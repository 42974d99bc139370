"""The `rope_parameters` of a transformers config, from a GGUF's keys and tensors."""

import math
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from foveal.errors import FovealError
from foveal.loading.gguf.contents import Contents
from foveal.loading.gguf.metadata import Metadata

# Each holds a divisor for every frequency.
_FIXED, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (_FIXED, _SHORT, _LONG)

_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_CONTEXT = 8192


def rope_parameters(
    keys: Metadata,
    contents: Contents,
    width: int,
    context_length: int,
    default_kind: str = "linear",
    damping: float = 0.0,
) -> dict[str, Any]:
    """width: how many channels of a head turn
    damping: YaRN's `mscale_all_dim`, in an architecture that has one
    """
    theta = keys.positive("rope.freq_base", 10000.0)
    kind = keys.get("rope.scaling.type", str, default_kind)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.refusal("rope.scaling.type", f"names the unknown scaling {kind!r}")
    # Older files have the second key. In either, 0 means no scaling.
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0))
    if factor < 0:
        raise keys.refusal("rope.scaling.factor", f"cannot be {factor}")
    factor = 1.0 if kind == "none" or factor == 0 else factor
    original = keys.size("rope.scaling.original_context_length", context_length)
    gain = keys.positive("rope.scaling.attn_factor", 1.0)  # Multiplies cos and sin.
    usable = {"yarn": (), "longrope": (_SHORT, _LONG)}.get(kind, (_FIXED,))
    for name in ROPE_TENSORS:
        if name in contents.tensors and name not in usable:
            raise FovealError(f"the tensor {name!r} does not go with RoPE scaling of type {kind!r}")

    if kind == "yarn":
        scaling = _yarn(keys, factor, original, gain, damping)
    elif kind == "longrope":
        short, long = (factor * _divisors(contents, name, width) for name in (_SHORT, _LONG))
        scaling = _longrope(short, long, original, context_length, gain)
    elif _FIXED in contents.tensors:
        divisors = factor * _divisors(contents, _FIXED, width)
        # Only LongRoPE takes any divisors, and with two equal sets it never changes them.
        general = _longrope(divisors, divisors, context_length, context_length, gain)
        scaling = (gain == 1 and _llama3(divisors, theta)) or general
    else:
        keys.expect("rope.scaling.attn_factor", 1.0)
        scaling = {"rope_type": "linear", "factor": factor} if factor != 1 else {}
    return {"rope_type": "default", "rope_theta": theta} | scaling


def has_longrope(contents: Contents) -> bool:
    return _LONG in contents.tensors


def proportional_rope(keys: Metadata, contents: Contents, width: int) -> dict[str, Any]:
    """Gemma 4's, in which only the first pairs turn. The others have a huge divisor."""
    for name in (_SHORT, _LONG):
        if name in contents.tensors:
            raise FovealError(f"the tensor {name!r} does not go with proportional RoPE")
    divisors = _divisors(contents, _FIXED, width)
    turning = int((divisors == 1).sum())
    if (divisors[turning:] < 1e20).any():
        raise FovealError(f"the tensor {_FIXED!r} must hold ones, and then only huge numbers")
    theta = keys.positive("rope.freq_base")
    proportion = share(2 * turning, width)
    return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": proportion}


def share(part: int, whole: int) -> float:
    """transformers rounds the product of this and `whole` down, which must give `part`."""
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, 1)


def _yarn(
    keys: Metadata, factor: float, original: int, gain: float, damping: float
) -> dict[str, Any]:
    growth = 0.1 * math.log(max(factor, 1))
    usual = (1 + growth) / (1 + damping * growth)
    # llama.cpp ignores this key. It comes from a checkpoint's `attention_factor`, which replaces
    # the usual factor, or from its `attn_factor`, which transformers ignores too. Only two values
    # are safe to ignore: the usual factor, and the `attn_factor` of DeepSeek-R1-0528-Qwen3-8B.
    stated = keys.positive("rope.scaling.yarn_attn_factor", usual)
    if not any(math.isclose(stated, safe, rel_tol=1e-4) for safe in (usual, 1 / usual)):
        raise keys.refusal("rope.scaling.yarn_attn_factor", f"is {stated}, which has two meanings")
    keys.expect("rope.scaling.yarn_ext_factor", 1.0)
    keys.expect("rope.scaling.yarn_log_multiplier", damping)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": gain * usual,
        "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.get("rope.scaling.yarn_truncate", bool, True),
    }


def _longrope(
    short: NDArray[Any], long: NDArray[Any], original: int, context_length: int, gain: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": original,
        "factor": context_length / original,
        "attention_factor": gain,
    }


def _llama3(divisors: NDArray[Any], theta: float) -> dict[str, Any] | None:
    """Llama 3's usual settings, if they give these divisors. The converter keeps only those."""
    factor, (low, high) = float(divisors.max()), _LLAMA3.values()
    turns = _LLAMA3_CONTEXT / (2 * math.pi) * theta ** -(np.arange(len(divisors)) / len(divisors))
    kept = np.clip((turns - low) / (high - low), 0, 1)
    if not np.allclose(divisors, 1 / (kept + (1 - kept) / factor), rtol=1e-5, atol=0):
        return None
    context = {"original_max_position_embeddings": _LLAMA3_CONTEXT}
    return {"rope_type": "llama3", "factor": factor, **_LLAMA3, **context}


def _divisors(contents: Contents, name: str, width: int) -> NDArray[Any]:
    tensor = contents.tensor(name)
    if tensor.shape == (width // 2,):
        divisors = gguf.dequantize(tensor.read(), tensor.type)
        if (np.isfinite(divisors) & (divisors > 0)).all():
            return divisors
    raise FovealError(f"the tensor {name!r} must hold {width // 2} positive numbers")
