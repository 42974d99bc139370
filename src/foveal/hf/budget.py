"""A model's memory budget."""

from transformers import PreTrainedModel

from foveal.errors import FovealError
from foveal.hf.identity import storage_type
from foveal.hf.native.config import head_size
from foveal.hf.state import EnabledState, enabled_state
from foveal.host.budget import Budget
from foveal.host.layout import Shape
from foveal.ops.arrays import dtype_name
from foveal.ops.backends import kernel_name
from foveal.ops.native import lib
from foveal.settings import cache_root


def budget_for(decoder: PreTrainedModel, size: int, state: EnabledState) -> Budget:
    if kernel_name(decoder.device) != lib.kernel():
        raise FovealError(f"a memory budget needs the CPU's kernels, not {decoder.device}'s")
    reasons = state.reasons
    if None not in reasons:
        raise FovealError(f"a memory budget needs layers that the index serves: {reasons[0]}")
    return Budget(size, reasons.count(None) - len(state.sources), cache_root())


def check_budget(decoder: PreTrainedModel, tokens: int) -> None:
    """Raises `BudgetError` if the budget cannot hold so many tokens, by the config's sizes."""
    state, config = enabled_state(decoder), decoder.config.get_text_config(decoder=True)
    if state.budget is not None:
        config = config.per_layer_config[state.reasons.index(None)]
        num_kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        shape = Shape(1, num_kv_heads, head_size(config))
        state.budget.check(shape, dtype_name(storage_type(decoder, state.cache_dtype)), tokens)
