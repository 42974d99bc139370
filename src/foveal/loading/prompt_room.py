"""Says, before a prompt is read, that its cache will not fit beside the weights."""

import warnings
from collections.abc import Callable
from functools import partial

from foveal.host.budget import BudgetError
from foveal.host.limits import MemoryLimits, memory_limits
from foveal.models.base import Model
from foveal.models.native import NativeModel
from foveal.settings import format_size

_OVERHEAD = 100 * 10**6  # Of a warm start, beyond its weights and cache.
_SHORT_PROMPT = 2048  # If not even its cache fits, the weights are at fault.


def prompt_check(model: Model, has_budget: bool) -> Callable[[int], None]:
    """Returns a check of a prompt's length. Only a native model knows its sizes beforehand."""
    if not isinstance(model, NativeModel):
        return lambda tokens: None
    cache_bytes = partial(model.cache_bytes, spare=0)
    return partial(_check, memory_limits(), model.weight_bytes, cache_bytes, has_budget)


def _check(
    limits: MemoryLimits,
    weights: int,
    cache_bytes: Callable[[int], int],
    has_budget: bool,
    tokens: int,
) -> None:
    """Only the cache can rule a prompt out: the system can drop mapped weights and reread them."""
    cache, spare = cache_bytes(tokens), limits.resident - weights - _OVERHEAD
    if (0 if has_budget else cache) <= spare:  # A cache need not fill its budget.
        return
    if spare >= cache_bytes(min(tokens, _SHORT_PROMPT)):
        advice = f"give --memory {max(spare * 4 // 5 // 10**6, 1)}MB, or read less with --passages"
    else:
        advice = "give --weights int4, or a smaller model from foveal list --all"
    sizes = f"the weights ({format_size(weights)}) and this prompt's cache"
    limit = f"the {format_size(limits.resident)} of memory here"
    if cache - cache_bytes(1) > limits.total:  # Its fixed part may never be written.
        raise BudgetError(f"{sizes} ({format_size(cache)}) exceed {limit}; {advice}")
    # Without the size, so that a chat gets one such warning and not one a turn.
    warnings.warn(
        f"{sizes} exceed {limit}, so it will be slow or be killed; {advice}", stacklevel=1
    )
