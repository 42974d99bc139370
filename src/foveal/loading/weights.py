"""Loads a causal LM's weights through transformers, and rounds them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers import (
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.logging import set_tqdm_hook

from foveal.errors import FovealError
from foveal.formats import is_converted
from foveal.hf.native.bridge import use_native_blocks
from foveal.hf.packed.experts import Offload, move_experts
from foveal.hf.packed.install import install_weights, packed_weights
from foveal.hf.packed.mxfp4 import StoredExperts
from foveal.hf.packed.quantize import quantize_model
from foveal.hf.unused_weights import check_unused
from foveal.host.weights import ROUNDED_FORMATS, Weight
from foveal.loading.multimodal import as_text_model, auto_class, from_text_model, tower_targets
from foveal.loading.prepared.folder import PreparedFolder
from foveal.loading.prepared.manifest import Origin
from foveal.loading.quantised import keeping_stored, settle
from foveal.loading.source import changed_error
from foveal.loading.widening import widen_the_rest
from foveal.progress import BYTES, Step


def load_plain(name: str, dtype: torch.dtype | str = torch.float32) -> PreTrainedModel:
    """Loads the unmodified model, by default in float32: most CPUs emulate bfloat16, slowly."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not is_converted(config):
        return _from_pretrained(name, config, dtype).requires_grad_(False)
    from foveal.convert import converted  # Other models need none of the toolkit.

    conversion = converted.locate(name)
    model = _from_pretrained(name, config, dtype, converted.BACKBONE)
    converted.restore(model, conversion)
    return model.requires_grad_(False)


def _from_pretrained(
    name: str, config: PreTrainedConfig, dtype: torch.dtype | str, variant: str | None = None
) -> PreTrainedModel:
    """Refuses a checkpoint whose tensors do not match its configuration."""
    with _reporting_tensors():
        loaded: Any = auto_class(config).from_pretrained(
            name,
            config=keeping_stored(config),
            dtype=dtype,
            variant=variant,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):  # transformers would fill them with noise.
        raise FovealError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    check_unused(model, sorted(loaded[1]["unexpected_keys"]))
    settle(model, float32=dtype == torch.float32)
    return model


@contextmanager
def _reporting_tensors() -> Iterator[None]:
    """Follows transformers' bar for loading, which takes long only if it converts the tensors."""

    def counted(bar: Iterable[Any], total: int) -> Iterator[Any]:
        with Step("Loading the weights", total, "tensors") as step:
            for item in bar:
                yield item
                step.advance()

    def hook(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bar = previous(factory, args, kwargs) if previous else factory(*args, **kwargs)
        is_loading = args and kwargs.get("desc") == "Loading weights"
        return counted(bar, len(args[0])) if is_loading else bar

    previous = set_tqdm_hook(hook)
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def make_fast(
    model: PreTrainedModel,
    weights: str,
    tokenizer: PreTrainedTokenizerBase | None = None,
    offload: Offload | None = None,
    origin: Origin | None = None,
) -> PreTrainedModel:
    """Rounds the model in place, and gives it native layers if its family has them.

    tokenizer: needed for int4, whose rounding runs the model on a text
    offload: 8-bit experts then go to their file a layer at a time, and are never all in memory
    origin: of an unedited model, from before it was loaded. Its int4 weights are then kept.
    """
    if weights == "int4":
        from foveal.loading.int4.model import round_to_int4

        assert tokenizer is not None
        _round_towers(model, weights)
        round_to_int4(model, tokenizer)
        if origin:
            _keep_rounding(model, origin)
    _place_experts(model, weights, offload)
    if weights in ROUNDED_FORMATS:
        with Step("Rounding the weights", unit=BYTES) as step:
            quantize_model(model, weights, step.update)
        widen_the_rest(model)
    use_native_blocks(model)
    return model


def _round_towers(model: PreTrainedModel, label: str) -> None:
    """They become int8, since int4's text says nothing of them, and prepared models lack them."""
    if towers := tower_targets(model):
        quantize_model(model, "int8", None, towers, label)


def _stored_experts(model: PreTrainedModel) -> dict[str, StoredExperts]:
    return {path: x for path, x in model.named_modules() if isinstance(x, StoredExperts)}


def _place_experts(model: PreTrainedModel, label: str, offload: Offload | None) -> None:
    if offload:
        move_experts(model, offload, label)
    for path, experts in _stored_experts(model).items():
        model.set_submodule(path, experts.in_memory(label))


def _keep_rounding(model: PreTrainedModel, origin: Origin) -> None:
    now = origin.now()
    if not now.is_same_version(origin):
        raise changed_error(origin.name)
    if now.state:  # Without one, no later run could tell that the files have changed.
        PreparedFolder().keep_weights(as_text_model(model, packed_weights(model)), now)


def reuse_rounding(
    model: PreTrainedModel,
    rounded: Mapping[str, Weight],
    label: str,
    offload: Offload | None = None,
) -> None:
    """As `make_fast`, with the weights that an earlier run has rounded."""
    _round_towers(model, label)
    stored = tuple(f"{path}." for path in _stored_experts(model))  # These were never rounded.
    own = from_text_model(model, rounded).items()
    install_weights(model, {name: x for name, x in own if not name.startswith(stored)}, label)
    _place_experts(model, label, offload)
    widen_the_rest(model)
    use_native_blocks(model)
