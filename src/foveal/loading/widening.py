"""Makes float32 what is left of a 16-bit checkpoint once its matrices are packed."""

import copy
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from foveal.hf.state import decoder_of


def widen_the_rest(model: Any) -> None:
    """Converts to float32 every tensor that was not packed."""
    narrow = (torch.float16, torch.bfloat16)
    derived = [name for name, x in model.named_non_persistent_buffers() if x.dtype in narrow]
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():  # Always a copy, which lets go of the file.
            tensor.data = tensor.data.to(torch.float32, copy=True)
    for config in (model.config, decoder_of(model).config):
        config.dtype = torch.float32
    # These were computed in 16 bits. A model with untouched weights has them in 32.
    for path, names in _by_part(model, derived).items():
        part = model.get_submodule(path)
        with no_init_weights():
            blank = type(part)._from_config(copy.deepcopy(part.config), dtype=torch.float32)
        for name in names:
            part.get_buffer(name).copy_(blank.get_buffer(name))


def _by_part(model: Any, names: list[str]) -> dict[str, list[str]]:
    """Groups tensors' names by the path of their tower, or else under "" for the whole model.

    A blank tower is small, where a blank model asks for more memory than many machines grant.
    """
    decoder = decoder_of(model)
    towers = [
        path
        for path, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and decoder not in module.modules()
    ]
    groups: dict[str, list[str]] = {}
    for name in names:
        path = next((path for path in towers if name.startswith(f"{path}.")), "")
        groups.setdefault(path, []).append(name.removeprefix(f"{path}."))
    return groups
