"""The files that a user leaves out, by patterns as in `.gitignore`."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from foveal.errors import FovealError


class Exclusion:
    def __init__(self, patterns: str | Sequence[str]) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        self._used: set[str] = set()
        for pattern in self.patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"exclude takes strings, not {type(pattern).__name__}")
            _matcher(pattern.removeprefix("!"))

    def within(self, folder: Path) -> Callable[[Path], bool]:
        """Tells whether a path, relative to the folder, is excluded. The last match decides."""
        rules = []
        for pattern in self.patterns:
            spellings = _spellings(pattern.removeprefix("!"), folder)
            rules += [(pattern, _matcher(spelling)) for spelling in spellings]

        def is_excluded(path: Path) -> bool:
            matching = [pattern for pattern, matches in rules if matches(path.as_posix())]
            self._used.update(matching)
            return bool(matching) and not matching[-1].startswith("!")

        return is_excluded

    def has_file(self, path: Path) -> bool:
        """For a file that is named. Patterns start at the working folder, if that holds it."""
        if not self.patterns:
            return False
        whole = Path(os.path.abspath(path))  # noqa: PTH100 (keeps links)
        if whole.is_relative_to(Path.cwd()):
            return self.within(Path())(whole.relative_to(Path.cwd()))
        return self.within(path.parent)(Path(path.name))

    def from_anywhere(self, folders: Sequence[Path]) -> tuple[str, ...]:
        """Patterns that leave out the same once these folders are given as absolute paths."""
        patterns = []
        for pattern in self.patterns:
            sign, plain = "!" * pattern.startswith("!"), pattern.removeprefix("!")
            others = dict.fromkeys(
                sign + folder.absolute().as_posix() + rest
                for folder in folders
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
