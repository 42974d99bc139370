"""A conversion from end to end: its text, its folder, training that resumes, and saving."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from foveal.convert import converted
from foveal.convert.converted import CHECKPOINT, Recipe
from foveal.convert.trainer import Schedule, Stage, Trainer
from foveal.documents.document import Document
from foveal.errors import FovealError
from foveal.formats import CONVERSION, TRAINING, is_converted
from foveal.hf.identity import fingerprint, identify
from foveal.hf.tokenizer import wrap_tokenizer
from foveal.host.tensorfile import DRAFT_PREFIX
from foveal.loading.checkpoint import Checkpoint
from foveal.ops import tensorfile
from foveal.tools.check.needles import fitted
from foveal.tools.convert.corpus import Corpus
from foveal.tools.lock import RunLock

_DRAFT_FILE = re.compile(rf"{re.escape(DRAFT_PREFIX)}\w{{6,8}}")


class Conversion:
    """Making it checks the settings and the folder. `train` resumes from a checkpoint there."""

    def __init__(
        self, source: Checkpoint, recipe: Recipe, schedule: Schedule, text: str, folder: Path
    ) -> None:
        self.source, self.recipe, self.schedule, self.folder = source, recipe, schedule, folder
        if is_converted(source.config):
            raise FovealError(f"{source.name} is already converted; give the original model")
        reach = recipe.window + recipe.sinks
        if recipe.form != "hybrid" and schedule.length <= reach:
            raise FovealError(
                f"the window and sinks cover {reach} tokens, so passages of {schedule.length} "
                f"teach nothing; give a larger --length"
            )
        limit = source.context_length
        if limit is not None and schedule.length > limit:
            raise FovealError(f"the model's window is {limit}; give a smaller --length")
        self.tokenizer = source.tokenizer()
        self.corpus = Corpus.of(self.tokenizer, text, schedule.length)
        fitted(Document("text", "."), wrap_tokenizer(self.tokenizer), limit)  # For the report.
        largest_ids = [int(self.corpus.training.max()), int(self.corpus.held_out.max())]
        source.limits.check_prompt(largest_ids)
        checksum = tensorfile.checksum(torch.cat([*self.corpus.training, self.corpus.held_out]))
        self._settings = {**asdict(recipe), **asdict(schedule), "text": checksum}
        self._check_folder()
        self.losses: list[float] = []

    def train(self, device: torch.device) -> Iterator[tuple[int, Stage, float]]:
        """Yields the steps done, the stage and the loss. At its end, the folder holds the model."""
        teacher = self.source.plain_model()
        self._settings["model"] = fingerprint(identify(teacher, 0, None), teacher.config)
        checkpoint = self.folder / CHECKPOINT
        with self._locked():
            self._check_folder()
            for path in filter(_is_unfinished, self.folder.iterdir()):
                with suppress(OSError):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            if (self.folder / converted.FILE).exists():
                with tensorfile.read(self.folder / converted.FILE, CONVERSION) as file:
                    self.losses = file.fields["losses"]
            else:
                teacher.to(device)
                trainer = Trainer(teacher, self.recipe, self.schedule, self.corpus.training)
                if checkpoint.exists():
                    with _starting_over():
                        trainer.resume(checkpoint)
                else:  # Now, so that a folder that cannot be written costs no training.
                    trainer.save(checkpoint, self._settings)
                self.losses = trainer.losses
                for stage, loss in trainer.run(checkpoint, self._settings):
                    yield len(self.losses), stage, loss
                self._save(trainer)
            checkpoint.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                is_new = not self.folder.exists()
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.callback(RunLock(self.folder).close)
            except OSError as error:
                raise FovealError(f"cannot make {self.folder}: {error.strerror}") from error
            try:
                yield
            finally:
                if is_new:
                    with suppress(OSError):  # Only an empty one goes, as after a refusal.
                        self.folder.rmdir()

    def _save(self, trainer: Trainer) -> None:
        notes = {"training": self._settings, "losses": self.losses}
        try:
            self.tokenizer.save_pretrained(self.folder)
            converted.save(self.folder, trainer.teacher, trainer.student, notes)
        except Exception as error:  # Tokenizers and safetensors have their own for a full disk.
            raise FovealError(
                f"cannot save the model in {self.folder}: {error}; the training is kept, "
                f"so run the same command again"
            ) from error

    def _settings_in_folder(self) -> dict[str, Any] | None:
        try:
            for name, form in ((converted.FILE, CONVERSION), (CHECKPOINT, TRAINING)):
                if (self.folder / name).exists():
                    with _starting_over(), tensorfile.read(self.folder / name, form) as file:
                        return dict(file.fields["training"])
            held = self.folder.iterdir() if self.folder.exists() else ()
            if not all(map(_is_unfinished, held)):
                raise FovealError(f"{self.folder} holds other files; give a new or empty folder")
        except OSError as error:
            raise FovealError(f"cannot use the folder {self.folder}: {error.strerror}") from error
        return None

    def _check_folder(self) -> None:
        earlier = self._settings_in_folder() or self._settings
        for key, ours in self._settings.items():
            theirs = earlier.get(key)
            if theirs != ours:
                hashed = key in ("text", "model")
                change = f"another {key}" if hashed else f"{key} {theirs}, not {ours}"
                raise FovealError(
                    f"{self.folder} holds a conversion with {change}; repeat its command to go on, "
                    f"or give another folder"
                )


def _is_unfinished(path: Path) -> bool:
    """Whether a run left it when killed while saving: a file or, from Foveal 0.1, a folder."""
    return path.match(".foveal-*") or bool(_DRAFT_FILE.fullmatch(path.name) and path.is_file())


@contextmanager
def _starting_over() -> Iterator[None]:
    try:
        yield
    except tensorfile.DamagedFileError as error:
        raise FovealError(f"{error}; to start over, give another folder") from error
