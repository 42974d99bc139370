"""The inputs of chosen layers during one call, without leaving the native path."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from foveal.hf.fused import TAPS_KEY, has_native_layers
from foveal.hf.state import decoder_of


def tapped(model: nn.Module, layers: Sequence[int], call: Callable[..., Any]) -> tuple[Any, Tensor]:
    """Runs `call`, which must hand its keywords to the model.

    Returns its output, and those layers' inputs as [batch, tokens, len(layers), dim].
    """
    if has_native_layers(decoder_of(model)):
        states: Any = dict.fromkeys(layers)
        output = call(**{TAPS_KEY: states})
        if all(state is not None for state in states.values()):
            return output, torch.stack([states[layer] for layer in layers], dim=2)
    else:
        output = call(output_hidden_states=True)
    return output, torch.stack([output.hidden_states[layer] for layer in layers], dim=2)
