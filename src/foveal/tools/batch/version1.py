"""Resuming results of version 1, which named jobs by other keys and recorded no digest of inputs.

All that is known of such an answer's age is that it is no younger than its file. So an input that
changed after the file was written makes it stale, and any other is taken to be what was read.
"""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from foveal.documents.folders import files_in
from foveal.errors import FovealError
from foveal.tools.batch.inputs import Inputs
from foveal.tools.batch.jobs import Job, Settings, digest

DEFAULT_LIMIT = 512  # `max_new_tokens`, where neither the job nor the command gave one.


def jobs_by_key(jobs: Sequence[Job], settings: Settings) -> dict[str, Job]:
    """The layout of the digested list is that of stored files, and must never change."""
    if any(option is not None for option in (settings.schema, *settings.prompting.values())):
        return {}  # Version 1 had none of these.
    salt = [settings.model, settings.keyed.weights, settings.threshold, settings.encoding]
    found, seen = {}, Counter[str]()
    for job in jobs:
        if job.reading.pages or job.reading.exclude or job.read in ("passages", "parts"):
            continue
        paths = [os.path.normpath(path) for path in job.reading.paths]
        reading = [paths, job.reading.text, job.reading.system]
        asked = [job.question, job.max_new_tokens or DEFAULT_LIMIT, job.temperature, job.seed]
        name = digest([salt, [0, "", job.id, job.error, reading, *asked]])
        seen[name] += 1
        found[f"{name}-{seen[name]}"] = job
    return found


def unchanged_since(written_ns: int, inputs: Inputs) -> Callable[[Job], bool]:
    """Tells whether a job's model and documents are all older than a results file."""

    def is_older(path: Path) -> bool:
        # ctime too, since moving or unpacking a file over another keeps its old mtime.
        links = (link.lstat() for link in (path, *path.parents) if link.is_symlink())
        return all(max(x.st_mtime_ns, x.st_ctime_ns) <= written_ns for x in (path.stat(), *links))

    @cache
    def model_is_unchanged() -> bool:
        return all(map(is_older, inputs.model_files()))

    @cache
    def document_is_unchanged(name: str) -> bool:
        path = Path(name)
        if ".." in path.parts or inputs.is_output(path):  # Version 1 misread `link/..`.
            return False
        try:
            if not path.is_dir():
                return path.is_file() and is_older(path)
            with warnings.catch_warnings(action="ignore"):
                files = [path / file for file in files_in(path)]
            # It also read jobs and results as documents. A folder's time shows a deleted file.
            misread = any(map(inputs.leave_out, files))
            return not misread and all(map(is_older, [*files, *_folders(path)]))
        except (OSError, FovealError):
            return False

    return lambda job: model_is_unchanged() and all(map(document_is_unchanged, job.reading.paths))


def _folders(root: Path) -> Iterator[Path]:
    for folder, inner, _ in os.walk(root):
        inner[:] = [name for name in inner if not name.startswith(".")]
        yield Path(folder)
