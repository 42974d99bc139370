"""The files that a user leaves out, by patterns as in `.gitignore`."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

from foveal.errors import FovealError


class Exclusion:
    """A pattern starts at a folder that is given, and also at the one that holds all `sources`.

    So `project/*`, as a shell expands it, loses what `project` would.
    """

    def __init__(self, patterns: str | Sequence[str], sources: Sequence[Path] = ()) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        self.thinned: set[Path] = set()  # The folders that have lost a file.
        self._used: set[str] = set()
        for pattern in self.patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"exclude takes strings, not {type(pattern).__name__}")
            _matcher(pattern.removeprefix("!"))
        self._matchers = cache(lambda *both: [_matcher(x) for x in _spellings(*both)])
        folders = defaultdict[str, list[Path]](list)  # Relative paths have a top of their own.
        for path in sources if self.patterns else ():
            folders[path.anchor].append(path if os.path.isdir(path) else path.parent)  # noqa: PTH112
        self._tops = {anchor: Path(os.path.commonpath(own)) for anchor, own in folders.items()}

    def within(self, folder: Path) -> Callable[[Path], bool]:
        """Tells whether a path, relative to one of the sources, is excluded."""
        top = self._tops.get(folder.anchor, folder)

        def is_excluded(path: Path) -> bool:
            if found := self._has({folder: path, top: (folder / path).relative_to(top)}):
                self.thinned.add(folder)
            return found

        return is_excluded if self.patterns else lambda path: False

    def has_file(self, path: Path) -> bool:
        """For one of the sources. Patterns also start at the working folder, if that holds it."""
        if not self.patterns:
            return False
        top, whole = self._tops[path.anchor], Path(os.path.abspath(path))  # noqa: PTH100 (keeps links)
        views = {top: path.relative_to(top)}
        if whole.is_relative_to(Path.cwd()):
            return self._has(views | {Path(): whole.relative_to(Path.cwd())})
        return self._has(views | {path.parent: Path(path.name)})

    def _has(self, views: Mapping[Path, Path]) -> bool:
        """Takes one file's path from each of some folders. The last match decides."""
        matching = [
            pattern
            for pattern in self.patterns
            for folder, path in views.items()
            if any(x(path.as_posix()) for x in self._matchers(pattern.removeprefix("!"), folder))
        ]
        self._used.update(matching)
        return bool(matching) and not matching[-1].startswith("!")

    def from_anywhere(self, folders: Sequence[Path]) -> tuple[str, ...]:
        """Patterns that leave out the same once these folders are given as absolute paths."""
        patterns = []
        for pattern in self.patterns:
            sign, plain = "!" * pattern.startswith("!"), pattern.removeprefix("!")
            others = dict.fromkeys(
                sign + folder.absolute().as_posix() + rest
                for folder in (*folders, *self._tops.values())
                for rest in _spellings(plain, folder)[1:]
                if rest not in _spellings(plain, folder.absolute())
            )
            patterns += [pattern, *others]
        return tuple(patterns)

    def warn_unused(self) -> None:
        """A mistyped pattern lets in what the user meant to keep out."""
        for pattern in self.patterns:
            if pattern not in self._used:
                warnings.warn(_unused(pattern), stacklevel=1)

    def never_warn(self) -> None:
        """Of these patterns, in this process."""
        for pattern in self.patterns:
            warnings.filterwarnings("ignore", re.escape(_unused(pattern)))


def _unused(pattern: str) -> str:
    return f"no file matches the excluded pattern {pattern!r}"


def _spellings(pattern: str, folder: Path) -> list[str]:
    """The pattern and, if it begins with the folder's path as a shell completes it, the rest."""
    starts = folder.as_posix(), f"./{folder.as_posix()}", folder.absolute().as_posix()
    rests = [pattern[len(start) :] for start in starts if pattern.startswith(f"{start}/")]
    if pattern.startswith("./"):
        rests.append(pattern[1:])
    return [pattern, *(rest for rest in rests if rest != "/")]


def _matcher(pattern: str) -> Callable[[str], bool]:
    from pathspec import GitIgnoreSpec  # Most runs exclude nothing.

    try:
        if not pattern.strip():
            raise ValueError
        # On a command line, a leading # begins a name and not a comment.
        return GitIgnoreSpec.from_lines(["\\" * pattern.startswith("#") + pattern]).match_file
    except ValueError:
        raise FovealError(
            f"exclude takes patterns as in .gitignore, such as '*.log' or 'build/', not {pattern!r}"
        ) from None
