"""A question, with what is asked of its answer."""

import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, TypeAlias

from foveal.documents.document import check_text
from foveal.errors import FovealError
from foveal.session.schema import Schema
from foveal.session.settings import check_read
from foveal.settings import ReadMode

if TYPE_CHECKING:
    from foveal.decode.options import BestOf, Scorer, Steering

AnyBestOf: TypeAlias = "int | BestOf | None"
AnySteering: TypeAlias = "Scorer | Steering | None"


@dataclass(frozen=True)
class Question:
    text: str
    schema: "Schema | None" = None
    max_new_tokens: int | None = None
    temperature: float = 0.0
    read: ReadMode | None = None  # None leaves it to the settings.
    seed: int | None = None  # `foveal batch` gives each job its own.
    may_reason: bool = True  # False for a note, whose few tokens must not go to thinking.
    best_of: "BestOf | None" = None
    steer: "Steering | None" = None

    def __post_init__(self) -> None:
        check_text("the question", self.text)
        if not self.text.strip():
            raise FovealError("the question is empty")
        limit, temperature = self.max_new_tokens, self.temperature
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise FovealError(f"max_new_tokens must be a whole number from 1 up, not {limit!r}")
        if not 0 <= temperature <= sys.float_info.max:
            raise FovealError(f"temperature must be a finite number from 0 up, not {temperature!r}")
        if self.read is not None:
            check_read(self.read)

    def guided(self, best_of: AnyBestOf, steer: AnySteering) -> Self:
        """With these arguments of `Session.ask`. Without them, the toolkit is not imported."""
        if best_of is None and steer is None:
            return self
        from foveal.decode.options import BestOf, Steering

        choice = best_of if best_of is None or isinstance(best_of, BestOf) else BestOf(best_of)
        steering = steer if steer is None or isinstance(steer, Steering) else Steering(steer)
        is_several = choice is not None and choice.samples > 1
        return replace(self, best_of=choice if is_several else None, steer=steering)

    def sampling_seed(self) -> int | None:
        """Lets `torch.manual_seed` repeat an answer. A program without torch has set no seed."""
        torch = sys.modules.get("torch")
        if self.seed is not None or not self.temperature or torch is None:
            return self.seed
        return int(torch.randint(2**63 - 1, (), device="cpu"))
