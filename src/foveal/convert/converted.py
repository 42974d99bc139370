"""The forms that a model can be converted to, and saving and restoring a converted model."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from foveal.convert.mixers import heads_of, install, layers_of
from foveal.errors import FovealError
from foveal.formats import CONVERSION, CONVERSION_MARK
from foveal.ops import tensorfile

FILE = "conversion.safetensors"
CHECKPOINT = "training.safetensors"  # Exists only until the training ends.
# The original weights are saved as this variant, so that plain transformers refuses the folder
# instead of opening it as the model it was before.
BACKBONE = "backbone"

Form = Literal["local", "linear", "hybrid", "orthros"]


@dataclass(frozen=True)
class Recipe:
    form: Form
    window: int
    sinks: int
    softmax_every: int = 1  # In a hybrid, every nth layer keeps softmax attention.
    kept: Sequence[int] = ()  # The layers that still attend to every token.

    def apply(self, model: PreTrainedModel) -> PreTrainedModel:
        """Gives the model untrained layers of this form, around its own projections."""
        # Loading imports this file for every model, but only a converted one needs the layers.
        from foveal.nn.attention import Attention
        from foveal.nn.causal import CausalLayer
        from foveal.nn.hybrid import GatedDeltaNet, hybrid_layers
        from foveal.nn.linearized import LinearizedAttention
        from foveal.nn.orthros import OrthrosAttention

        heads, window, sinks = heads_of(model), self.window, self.sinks
        if wrong := set(self.kept) - set(range(len(heads))):
            raise FovealError(f"layer {min(wrong)} is not among the model's {len(heads)}")
        layers: list[CausalLayer]
        if self.form == "hybrid":
            layers = hybrid_layers(heads, window=window, sinks=sinks, every=self.softmax_every)
        else:
            kind = {"linear": LinearizedAttention, "orthros": OrthrosAttention, "local": Attention}
            layers = [kind[self.form](each, window=window, sinks=sinks) for each in heads]
        whole = OrthrosAttention if self.form == "orthros" else Attention
        for number in self.kept:
            layers[number] = whole(heads[number], window=None)
        for layer in layers:
            if isinstance(layer, GatedDeltaNet):
                # It goes unused, so `warn_of_missing_components` should report it.
                layer.heads.rotary = None
        install(model, [layer.to(model.device) for layer in layers])
        mark = asdict(self) | {"kept": list(self.kept)}
        if not self.kept:  # As in version 1, whose saved caches name the mark.
            del mark["kept"]
        setattr(model.config, CONVERSION_MARK, mark)
        return model


def learned(model: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors that a conversion adds or changes, by name.

    They are each layer's tensors outside its `Heads`, and all of a `GatedDeltaNet`'s.
    """
    from foveal.nn.hybrid import GatedDeltaNet

    return {
        f"{number}.{name}": tensor
        for number, layer in enumerate(layers_of(model))
        for name, tensor in layer.state_dict(keep_vars=True).items()
        if isinstance(layer, GatedDeltaNet) or not name.startswith("heads.")
    }


def assign(model: PreTrainedModel, tensors: dict[str, Tensor]) -> None:
    """Replaces the tensors that `learned` names with `tensors`, keeping the latter's dtype."""
    own = learned(model)
    if {k: x.shape for k, x in own.items()} != {k: x.shape for k, x in tensors.items()}:
        raise FovealError("the conversion's tensors do not fit the model")
    for name, tensor in own.items():
        tensor.data = tensors[name].to(tensor.device)


def save(
    folder: Path, original: PreTrainedModel, student: PreTrainedModel, notes: dict[str, Any]
) -> None:
    """Writes the original weights and the student's learned tensors to `folder`.

    `original` is the float32 model before conversion. This may narrow the weights that the two
    models share, so neither should be used afterwards.
    """
    recipe = getattr(student.config, CONVERSION_MARK)
    setattr(original.config, CONVERSION_MARK, recipe)
    original.to(_narrowest(original)).save_pretrained(folder, variant=BACKBONE)
    fields = {"recipe": recipe, **notes}
    tensorfile.write(folder / FILE, CONVERSION, fields, learned(student), durable=True)
    # safetensors creates files that only their owner can read.
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", path)


def _narrowest(model: PreTrainedModel) -> torch.dtype:
    """The smallest floating-point type that holds every weight exactly."""
    weights = [x for x in model.state_dict().values() if x.is_floating_point()]
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(x.to(dtype).float(), x) for x in weights):
            return dtype
    return torch.float32


def locate(name: str) -> Path:
    """The path of the conversion's file, for a local folder or a repository on the Hub."""
    path = cached_file(name, FILE, _raise_exceptions_for_missing_entries=False)
    if path is None:
        raise FovealError(
            f"it has no {FILE}; finish it with the same `foveal convert`, or, if save_pretrained "
            f"wrote it, use the folder that `foveal convert` wrote"
        )
    return Path(path)


def restore(model: PreTrainedModel, path: Path) -> None:
    """Converts the loaded original model by the recipe and the tensors in the file at `path`."""
    with tensorfile.read(path, CONVERSION) as file:
        assign(Recipe(**file.fields["recipe"]).apply(model), dict(file))
