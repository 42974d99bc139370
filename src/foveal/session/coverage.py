"""How much of the documents, and of the conversation, an answer has seen."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from foveal.settings import counted


@dataclass(frozen=True)
class Coverage:
    """How much of the documents the model read for an answer."""

    mode: Literal["whole", "passages", "parts"]
    tokens: int
    total_tokens: int  # An estimate, if only passages were read.
    files: int
    total_files: int
    passages: int = 0  # With those of earlier turns that are still in view.
    parts: int = 0
    cut_notes: int = 0  # Notes on parts that ran into their limit, and so may have left things out.

    @property
    def is_complete(self) -> bool:
        return self.mode != "passages"

    def line(self, how: str = 'read="parts"') -> str:
        """For people. `how` is the caller's name for reading every part."""
        files = counted(self.total_files, "file")
        if self.mode == "whole":
            return f"Read all {self.tokens:,} tokens of {files}."
        if self.mode == "parts":
            cut = f", {self.cut_notes:,} of which were cut short" if self.cut_notes else ""
            return (
                f"Read all {self.tokens:,} tokens of {files} in {counted(self.parts, 'part')}, "
                f"and answered from notes on them{cut}."
            )
        among = f" from {self.files:,} of {files}" if self.total_files > 1 else ""
        return (
            f"Read only {counted(self.passages, 'passage')}{among}: {self.tokens:,} of about "
            f"{self.total_tokens:,} tokens. For a question about everything, use {how}."
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Dropped:
    """What left the model's view to make room for a turn."""

    turns: int
    passages: int

    def line(self) -> str:
        gone = [f"the oldest {counted(self.turns, 'turn')}"] if self.turns else []
        gone += [f"{counted(self.passages, 'passage')} of earlier turns"] if self.passages else []
        return f"To make room, the model no longer sees {' or '.join(gone)}."

    def as_json(self) -> dict[str, Any]:
        return asdict(self)
