"""A conversion from end to end: its text, its folder, training that resumes, and saving."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from foveal.convert.trainer import Schedule, Stage, Trainer
from foveal.engine.checkpoint import Checkpoint
from foveal.errors import FovealError
from foveal.formats import CONVERSION, TRAINING
from foveal.hf import converted
from foveal.hf.converted import CHECKPOINT, Recipe
from foveal.hf.identity import digest, identify
from foveal.hf.loading import load_plain
from foveal.ops import tensorfile

_HELD_OUT = 0.1  # The text's end.
_PIECE = 100_000  # Characters; tokenising megabytes at once takes gigabytes.


@dataclass(frozen=True)
class Corpus:
    training: Tensor  # [passages, length]
    held_out: Tensor  # [tokens]
    opening: Tensor  # What the tokenizer puts before any text, [0 or 1].

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, text: str, length: int) -> "Corpus":
        options: dict[str, Any] = {"add_special_tokens": False, "split_special_tokens": True}
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        encoded = (tokenizer.encode(piece, verbose=False, **options) for piece in pieces)
        ids = torch.cat([torch.tensor(piece, dtype=torch.long) for piece in encoded])
        held = max(int(_HELD_OUT * len(ids)), length)
        if len(ids) - held < length:
            raise FovealError(
                f"the text has {len(ids)} tokens, but training and testing each need a passage of "
                f"{length}; give more text, or a smaller --length"
            )
        first = tokenizer.encode("a")[:1]
        opening = torch.tensor(first if first == [tokenizer.bos_token_id] else [], dtype=torch.long)
        return cls(_passages(ids[:-held], opening, length), ids[-held:], opening)

    def test_passages(self, length: int) -> Tensor:
        """[count, length], or one shorter passage if that is all there is."""
        return _passages(self.held_out, self.opening, min(length, len(self.held_out)))


def _passages(ids: Tensor, opening: Tensor, length: int) -> Tensor:
    rows = ids.unfold(0, length - len(opening), length - len(opening))
    return torch.cat([opening.expand(len(rows), -1), rows], dim=1)


class Conversion:
    """Checks all it can before it loads weights. Run again, it goes on from where it stopped."""

    def __init__(
        self, source: Checkpoint, recipe: Recipe, schedule: Schedule, text: str, folder: Path
    ) -> None:
        self.source, self.recipe, self.schedule, self.folder = source, recipe, schedule, folder
        if converted.is_converted(source.config):
            raise FovealError(f"{source.name} is already converted; give the original model")
        reach = recipe.window + recipe.sinks
        if recipe.form != "hybrid" and schedule.length <= reach:
            raise FovealError(
                f"the window and sinks cover {reach} tokens, so passages of {schedule.length} "
                f"teach nothing; give a larger --length"
            )
        if source.window is not None and schedule.length > source.window:
            raise FovealError(f"the model's window is {source.window}; give a smaller --length")
        self.tokenizer = source.tokenizer()
        self.corpus = Corpus.of(self.tokenizer, text, schedule.length)
        source.check_prompt([int(self.corpus.training.max()), int(self.corpus.held_out.max())])
        checksum = tensorfile.checksum(torch.cat([*self.corpus.training, self.corpus.held_out]))
        self._settings = {**asdict(recipe), **asdict(schedule), "text": checksum}
        self._earlier = self._settings_in_folder()
        self._check_same()
        self.losses: list[float] = []

    def train(self, device: torch.device) -> Iterator[tuple[int, Stage, float]]:
        """Yields the steps done, the stage and the loss. At its end, the folder holds the model."""
        teacher = self.source.plain_model()
        self._settings["model"] = digest(identify(teacher, 0, None)["tensors"])
        self._check_same()
        checkpoint = self.folder / CHECKPOINT
        if (self.folder / converted.FILE).exists():
            with tensorfile.read(self.folder / converted.FILE, CONVERSION) as file:
                self.losses = file.fields["losses"]
        else:
            teacher.to(device)  # type: ignore[arg-type]
            trainer = Trainer(teacher, self.recipe, self.schedule, self.corpus.training)
            if checkpoint.exists():
                trainer.resume(checkpoint)
            else:  # Now, so that a folder that cannot be written costs no training.
                self._make_folder()
                trainer.save(checkpoint, self._settings)
            self.losses = trainer.losses
            for stage, loss in trainer.run(checkpoint, self._settings):
                yield len(self.losses), stage, loss
            self._save(trainer)
        checkpoint.unlink(missing_ok=True)

    def _make_folder(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FovealError(f"cannot make {self.folder}: {error.strerror}") from error

    def _save(self, trainer: Trainer) -> None:
        notes = {"training": self._settings, "losses": self.losses}
        original = load_plain(self.source.name, "auto")
        try:
            self.tokenizer.save_pretrained(self.folder)
            converted.save(self.folder, original, trainer.student, notes)
        except Exception as error:  # Tokenizers and safetensors have their own for a full disk.
            raise FovealError(
                f"cannot save the model in {self.folder}: {error}; the training is kept, "
                f"so run the same command again"
            ) from error

    def _settings_in_folder(self) -> dict[str, Any] | None:
        try:
            for name, form in ((converted.FILE, CONVERSION), (CHECKPOINT, TRAINING)):
                if (self.folder / name).exists():
                    with tensorfile.read(self.folder / name, form) as file:
                        return dict(file.fields["training"])
            held = self.folder.iterdir() if self.folder.exists() else ()
            # A run that was killed in its first save leaves such a draft.
            if any(not path.name.startswith(".foveal-") for path in held):
                raise FovealError(f"{self.folder} holds other files; give a new or empty folder")
        except OSError as error:
            raise FovealError(f"cannot use the folder {self.folder}: {error.strerror}") from error
        return None

    def _check_same(self) -> None:
        for key, ours in self._settings.items() if self._earlier else ():
            theirs = (self._earlier or {}).get(key)
            if theirs != ours:
                hashed = key in ("text", "model")
                change = f"another {key}" if hashed else f"{key} {theirs}, not {ours}"
                raise FovealError(
                    f"{self.folder} holds a conversion with {change}; repeat its command to go on, "
                    f"or give another folder"
                )
