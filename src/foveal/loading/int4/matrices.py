"""The matrices of a model that int4 rounds, and what is measured of each."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal.errors import FovealError
from foveal.hf.packed.kinds import FP8_SCALES, expert_stacks, scaled, stored_matrix
from foveal.hf.packed.quantize import targets
from foveal.loading.int4.moments import InputMoments

_LARGEST_WEIGHT = torch.finfo(torch.float16).max  # Scales are float16.


@dataclass(eq=False)
class Matrix:
    """names: as `install_weights` takes them; a tied matrix has several
    family: matrices of one family must share a format, as the gates of a layer's experts do
    weight: [outputs, inputs], as the checkpoint has it
    scales: those of a weight in FP8
    moments: of its inputs, or None if the model never multiplied by it
    sensitivity: the KL that rounding it adds, up to a factor that depends only on the format
    """

    names: list[str]
    family: str
    weight: Tensor
    moments: InputMoments | None = None
    sensitivity: float = 0.0
    is_head: bool = False
    scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    def values(self) -> Tensor:
        """[outputs, inputs] of 16- or 32-bit floats."""
        return scaled(self.weight, self.scales)

    def check_values(self) -> None:
        if not all(abs(float(x)) <= _LARGEST_WEIGHT for x in self.values().aminmax()):
            raise FovealError(
                f"{self.names[0]} holds NaN or values beyond ±{_LARGEST_WEIGHT:.0f}, "
                f"which int4 cannot store"
            )


def find_matrices(model: Any) -> dict[str, list[Matrix]]:
    """By the path of each module to round: its matrix, or each expert's gate, up and down."""
    found: dict[str, list[Matrix]] = {}
    by_weight: dict[int, Matrix] = {}
    for path, module, weight in targets(model):
        if weight.ndim == 3:
            found[path] = _expert_matrices(path, module)
            continue
        new = Matrix([], path, stored_matrix(module), scales=vars(module).get(FP8_SCALES))
        matrix = by_weight.setdefault(id(weight), new)
        matrix.names.append(f"{path}.weight")
        matrix.is_head |= module is model.get_output_embeddings()
        found[path] = [matrix]
    return found


def _expert_matrices(path: str, experts: Any) -> list[Matrix]:
    stacks = expert_stacks(experts)
    return [
        Matrix([f"{path}.{number}.{kind}.weight"], f"{path}.{kind}", stack[number])
        for number in range(len(experts.down_proj))
        for kind, stack in zip(("gate_proj", "up_proj", "down_proj"), stacks, strict=True)
    ]
