"""A conversion from end to end: its text, its folder, training that resumes, and saving."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from foveal.convert import converted
from foveal.convert.converted import CHECKPOINT, Recipe
from foveal.convert.plain_attention import check_plain_attention
from foveal.convert.trainer import Schedule, Stage, Trainer
from foveal.documents.document import Document
from foveal.errors import FovealError
from foveal.formats import CONVERSION, TRAINING, is_converted
from foveal.hf.identity import fingerprint, identify
from foveal.hf.tokenizer import wrap_tokenizer
from foveal.host.tensorfile import DRAFT_PREFIX
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.opened import open_model
from foveal.ops import tensorfile
from foveal.tools.check.needles import fitted
from foveal.tools.convert.choosing import Chooser, Windows
from foveal.tools.convert.corpus import Corpus
from foveal.tools.lock import RunLock

_DRAFT_FILE = re.compile(rf"{re.escape(DRAFT_PREFIX)}\w{{6,8}}")


@dataclass(frozen=True)
class Measuring:
    """How the original is measured, to choose the layers that stay and for the report."""

    keep: int | None  # How many stay. None is the fewest that keep recall.
    tokens: int  # In each context.
    weights: str


class Conversion:
    """Making it checks the settings and the folder. `train` resumes from a checkpoint there.

    It also sets the recipe's `kept`: to that of an earlier run in the folder, or by measuring.
    """

    def __init__(
        self,
        source: Checkpoint,
        recipe: Recipe,
        schedule: Schedule,
        measuring: Measuring,
        text: str,
        folder: Path,
    ) -> None:
        self.source, self.recipe, self.schedule, self.folder = source, recipe, schedule, folder
        self.measuring = measuring
        if is_converted(source.config):
            raise FovealError(f"{source.name} is already converted; give the original model")
        layers = getattr(source.config.get_text_config(decoder=True), "num_hidden_layers", 0)
        if measuring.keep and measuring.keep >= layers:
            raise FovealError(f"the model has {layers} layers; give a smaller --keep")
        reach = recipe.window + recipe.sinks
        if recipe.form in ("linear", "orthros") and schedule.length <= reach:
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
        del self._settings["kept"]  # Until it is known.
        self._check_folder()
        self.losses: list[float] = []

    def train(self, device: torch.device) -> Iterator[tuple[int, Stage, float]]:
        """Yields the steps done, the stage and the loss. At its end, the folder holds the model."""
        teacher = self.source.plain_model()
        self._settings["model"] = fingerprint(identify(teacher, 0, None), teacher.config)
        checkpoint = self.folder / CHECKPOINT
        with self._locked():
            self._choose_kept(teacher, self._check_folder())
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

    def _choose_kept(self, teacher: PreTrainedModel, earlier: dict[str, Any] | None) -> None:
        kept: Sequence[int] = earlier.get("kept", ()) if earlier else ()
        if earlier is None and self.measuring.keep != 0:
            check_plain_attention(teacher)  # A refusal should not wait for the measuring.
            opened = open_model(self.source.name, self.measuring.weights)
            windows = Windows(opened, self.recipe.window, self.recipe.sinks)
            chooser = Chooser(windows, self.corpus.training_ids, self.measuring.tokens)
            kept = chooser.choose(self.measuring.keep)
        self.recipe, self._settings["kept"] = replace(self.recipe, kept=kept), list(kept)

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

    def _check_folder(self) -> dict[str, Any] | None:
        """Returns the settings of an earlier run, if there was one."""
        if (earlier := self._settings_in_folder()) is None:
            return None
        count = len(earlier.get("kept", ()))
        keep = count if self.measuring.keep is None else self.measuring.keep
        for key, ours in (self._settings | {"keep": keep}).items():
            theirs = count if key == "keep" else earlier.get(key)
            if theirs != ours:
                hashed = key in ("text", "model")
                change = f"another {key}" if hashed else f"{key} {theirs}, not {ours}"
                raise FovealError(
                    f"{self.folder} holds a conversion with {change}; repeat its command to go on, "
                    f"or give another folder"
                )
        return earlier


def _is_unfinished(path: Path) -> bool:
    """Whether a run left it when killed while saving: a file or, from Foveal 0.1, a folder."""
    return path.match(".foveal-*") or bool(_DRAFT_FILE.fullmatch(path.name) and path.is_file())


@contextmanager
def _starting_over() -> Iterator[None]:
    try:
        yield
    except tensorfile.DamagedFileError as error:
        raise FovealError(f"{error}; to start over, give another folder") from error
