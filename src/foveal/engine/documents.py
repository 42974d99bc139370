"""Reading the user's documents."""

from dataclasses import dataclass
from pathlib import Path

from foveal.errors import FovealError

STDIN = "-"
_FORMATS = {b"GGUF": "a GGUF model", b"%PDF-": "a PDF", b"PK\x03\x04": "a ZIP or Office file"}


@dataclass(frozen=True)
class Document:
    name: str
    text: str


def read_document(source: str) -> Document:
    """Reads a UTF-8 text file, or standard input for `-`."""
    label = "standard input" if source == STDIN else source
    try:
        with open(0 if source == STDIN else source, "rb", closefd=source != STDIN) as file:
            # Look before reading it all: a model file given by mistake runs to gigabytes.
            start = file.read(4096)
            _refuse_binary(label, start)
            text = (start + file.read()).decode("utf-8-sig")
    except FileNotFoundError:
        raise FovealError(f"{label}: no such file") from None
    except IsADirectoryError:
        raise FovealError(f"{label} is a folder; name the files in it") from None
    except OSError as error:
        raise FovealError(f"cannot read {label}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise FovealError(
            f"{label} is not UTF-8 text (byte {error.start}); convert it to UTF-8"
        ) from None
    if not text.strip():
        raise FovealError(f"{label} is empty")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    name = Path(source).name.encode(errors="replace").decode()
    return Document("stdin" if source == STDIN else name, text)


def _refuse_binary(label: str, start: bytes) -> None:
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise FovealError(f"{label} is UTF-16 or UTF-32 text; convert it to UTF-8")
    if b"\0" in start or start.startswith(b"%PDF-"):
        kinds = (kind for magic, kind in _FORMATS.items() if start.startswith(magic))
        raise FovealError(f"{label} is {next(kinds, 'a binary file')}, not text; give a text file")
