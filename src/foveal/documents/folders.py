"""Listing the files of a folder that are meant to be read."""

import os
import re
import subprocess
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import ignore

from foveal.documents.secrets import is_secret_name

_CATCH_ALL = re.compile(r"(?m)^(?!!)(\S*/)?\*+\s*$")


def files_in(folder: Path, is_excluded: Callable[[Path], bool] = lambda path: False) -> list[Path]:
    """Relative paths in order of name. Links and secrets that are left out get a warning."""
    root = folder.resolve()
    listed = {path for path in _listed(root) if not any(p.startswith(".") for p in path.parts)}
    listed = {path for path in listed if not is_excluded(path)}
    files, secrets, links = list[Path](), list[Path](), list[Path]()
    for path in sorted(listed):
        target = Path(os.path.realpath(root / path))
        # A link may lead to anything, so it is followed only to a file that is read anyway.
        inner = target.relative_to(root) if target.is_relative_to(root) else None
        if inner not in listed or ((root / path).is_symlink() and not target.is_file()):
            links.append(path)
        elif target.is_file():
            (secrets if is_secret_name(path) or is_secret_name(target) else files).append(path)
    warn_skipped("what may hold secrets", folder, secrets)
    warn_skipped("links to folders, and to files that it does not hold,", folder, links)
    return files


def warn_skipped(what: str, folder: Path, paths: list[Path]) -> None:
    if paths:
        more = f" and {len(paths) - 10} more" if len(paths) > 10 else ""
        names = ", ".join(map(str, paths[:10])) + more
        warnings.warn(f"skipped {what} in {folder}: {names}", stacklevel=1)


def _listed(root: Path) -> set[Path]:
    """The paths that Git tracks or does not ignore. Ignore files apply even without Git."""
    upwards = [root, *root.parents]
    top = next((at for at, folder in enumerate(upwards) if (folder / ".git").exists()), None)
    listed = set(_walk(root, inherit=top is not None))
    if top is not None:
        rules = (folder / ".gitignore" for folder in upwards[1 : top + 1])
        texts = (file.read_text(errors="replace") for file in rules if file.is_file())
        if not listed and any(map(_CATCH_ALL.search, texts)):
            listed = set(_walk(root, inherit=False))  # Naming the folder overrules a "*" above it.
        tracked = (Path(name) for name in _git(root, "ls-files", "-z").split("\0") if name)
        listed |= {path for path in tracked if os.path.lexists(root / path)}
    return listed


def _walk(root: Path, inherit: bool) -> Iterator[Path]:
    builder = ignore.WalkBuilder(root).ignore(False).parents(inherit).require_git(inherit)
    # The library looks for this setting only in the user's own configuration.
    own = root / _git(root, "config", "--path", "core.excludesFile").rstrip("\n")
    if own.is_file():
        builder.add_ignore(own)
    walk = builder.build()
    while True:
        try:
            entry = next(walk)
        except StopIteration:
            return
        except (ignore.Error, ignore.IOError) as error:
            warnings.warn(f"skipped a folder or an ignore rule: {error}", stacklevel=1)
        else:
            if entry.depth():
                yield entry.path().relative_to(root)


def _git(folder: Path, *arguments: str) -> str:
    # A repository's own configuration could name a program as its monitor.
    command = ["git", "-c", "core.fsmonitor=false", "-C", str(folder), *arguments]
    try:
        return os.fsdecode(
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
        )
    except FileNotFoundError:
        return ""
