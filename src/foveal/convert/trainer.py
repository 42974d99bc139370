"""Trains any conversion: first layer by layer, then on the logits, with checkpoints."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from foveal.convert.converted import Recipe, assign, learned
from foveal.convert.losses import match_layers, match_logits
from foveal.convert.student import make_student
from foveal.convert.transfer import warn_of_missing_components
from foveal.errors import FovealError
from foveal.formats import TRAINING
from foveal.ops import tensorfile

CHECKPOINT_SECONDS = 60.0
_WARM_UP = 0.05  # The share of each stage's steps.

Stage = Literal["layers", "logits"]


@dataclass(frozen=True)
class Schedule:
    layer_steps: int
    logit_steps: int
    layer_rate: float
    logit_rate: float
    length: int
    batch_size: int
    transfer: float
    seed: int

    @property
    def steps(self) -> int:
        return self.layer_steps + self.logit_steps

    def at(self, step: int) -> tuple[Stage, int, float]:
        """The stage, the step within it, and the learning rate: a warm-up, then a cosine."""
        first = step < self.layer_steps
        done = step if first else step - self.layer_steps
        total = self.layer_steps if first else self.logit_steps
        shape = min(1, (done + 1) / (_WARM_UP * total)) * (1 + math.cos(math.pi * done / total)) / 2
        rate = self.layer_rate if first else self.logit_rate
        return "layers" if first else "logits", done, rate * shape


def _rate_share(pretrained: Tensor) -> float:
    """The factor on a pretrained tensor's learning rate.

    The rate suits new parameters, whose size is about 1, so it is scaled by this tensor's RMS.
    """
    return float((1.5 * pretrained.detach().square().mean().sqrt()).clamp(1e-3, 1))


class Trainer:
    """Each step's batch and rate depend only on its number, so resuming changes no result."""

    def __init__(
        self, teacher: PreTrainedModel, recipe: Recipe, schedule: Schedule, passages: Tensor
    ) -> None:
        """passages: [count, schedule.length]"""
        self.teacher, self.schedule, self._passages = teacher, schedule, passages
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(schedule.seed)
            self.student = make_student(teacher, recipe, self._batch(0))
        warn_of_missing_components(teacher, self.student)
        self._parameters = {k: x for k, x in learned(self.student).items() if x.requires_grad}
        if schedule.steps and not self._parameters:
            raise FovealError("no layer is left to train, as all keep softmax; use --to local")
        groups = [
            {"params": [p], "share": _rate_share(p) if ".heads." in name else 1.0}
            for name, p in self._parameters.items()
        ]
        self._optimiser = torch.optim.Adam(
            groups or [{"params": []}], betas=(0.9, 0.95), fused=True
        )
        self.losses: list[float] = []  # One for each step so far.

    def run(self, checkpoint: Path, settings: dict[str, Any]) -> Iterator[tuple[Stage, float]]:
        """Yields each step's stage and loss, and keeps `checkpoint` up to date."""
        saved = time.monotonic()
        while len(self.losses) < self.schedule.steps:
            stage, loss = self._step(len(self.losses))
            self.losses.append(loss)
            ended = len(self.losses) in (self.schedule.layer_steps, self.schedule.steps)
            if ended or time.monotonic() - saved > CHECKPOINT_SECONDS:
                self.save(checkpoint, settings)
                saved = time.monotonic()
            yield stage, loss

    def save(self, path: Path, settings: dict[str, Any]) -> None:
        tensors = {f"learned/{name}": x for name, x in learned(self.student).items()}
        for name, parameter in self._parameters.items():
            moments = self._optimiser.state.get(parameter, {})
            tensors |= {f"{moment}/{name}": x for moment, x in moments.items()}
        fields = {"training": settings, "losses": self.losses}
        tensorfile.write(path, TRAINING, fields, tensors, durable=True)

    def resume(self, path: Path) -> None:
        with tensorfile.read(path, TRAINING) as file:
            tensors = {}
            for key, tensor in file.items():
                kind, name = key.split("/")
                if kind == "learned":
                    tensors[name] = tensor
                else:
                    parameter = self._parameters[name]
                    self._optimiser.state[parameter][kind] = tensor.to(parameter.device)
            assign(self.student, tensors)
            self.losses = file.fields["losses"]

    def _batch(self, step: int) -> Tensor:
        """Every passage is used once before any is used again."""
        size, rows = self.schedule.batch_size, []
        for index in range(step * size, (step + 1) * size):
            epoch, place = divmod(index, len(self._passages))
            generator = torch.Generator().manual_seed(self.schedule.seed + epoch)
            rows.append(int(torch.randperm(len(self._passages), generator=generator)[place]))
        return self._passages[rows].to(self.teacher.device)

    @torch.enable_grad()
    def _step(self, step: int) -> tuple[Stage, float]:
        stage, done, rate = self.schedule.at(step)
        if done == 0:  # Adam's moments are reset, since the stages' gradients differ in size.
            self._optimiser.state.clear()
        for group in self._optimiser.param_groups:
            group["lr"] = rate * group["share"]
        self._optimiser.zero_grad()
        if stage == "layers":
            transfer = self.schedule.transfer
            loss = match_layers(self.teacher, self.student, self._batch(step), transfer)
        else:
            loss = match_logits(self.teacher, self.student, self._batch(step))
        size = nn.utils.clip_grad_norm_(self._parameters.values(), 1.0)
        if not math.isfinite(loss + float(size)):
            raise FovealError(
                f"training diverged at step {step + 1}; start again with a lower --rate, "
                f"in another folder"
            )
        self._optimiser.step()
        return stage, loss
