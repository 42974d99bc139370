"""What commands write to the terminal besides their results."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from foveal.cli.progress import erased

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` without control characters, which a terminal would obey, or a path's raw bytes."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text)


def note(message: str) -> None:
    """Writes one line to stderr."""
    with erased():
        print(printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def notes(lines: Iterable[str]) -> None:
    for line in lines:
        note(line)


def aside(message: str) -> None:
    """A note that is faint on a terminal."""
    with erased():
        write(dimmed(printable(" ".join(message.splitlines()))) + "\n", sys.stderr)


def write(text: str, file: TextIO) -> None:
    """Writes at once, with a question mark for what the file's encoding lacks."""
    encoding = file.encoding or "utf-8"  # A StringIO has none.
    print(text.encode(encoding, errors="replace").decode(encoding), end="", file=file, flush=True)


def is_styled(file: TextIO) -> bool:
    """Whether `file` is a terminal that takes styles and cursor movements."""
    if not file.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return False
    if sys.platform == "win32":
        from rich.console import detect_legacy_windows

        return not detect_legacy_windows()
    return True


def dimmed(text: str, file: TextIO | None = None) -> str:
    """`text` for a file, by default stderr: faint if that is a terminal."""
    return f"\x1b[2m{text}\x1b[0m" if is_styled(file or sys.stderr) else text


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Writes to stdout, with every column but the first aligned right."""
    from rich import box  # Here, since rich is slow to import and most runs print no table.
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, column in enumerate(columns):
        table.add_column(column, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    print(printable(title))
    console = Console(markup=False, highlight=False)
    console.width = max(
        console.width, 100, 80 + max((len(r[0]) for r in rows), default=0)
    )  # Wrapping is better than a figure cut short.
    console.print(table)
