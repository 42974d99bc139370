"""Turning bytes into text."""

import codecs
import re
import unicodedata
import warnings
from collections.abc import Callable

from foveal.documents.limits import NoTextError
from foveal.errors import FovealError

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_DATA_ADDRESS = re.compile(r"data:[\w/+.-]++(;[\w=-]++)*;base64,[A-Za-z0-9+/=%]{100,}+")
_TELLING_LINE = re.compile(rb"(?m)^.*?(?:[\x80-\xff]|charset|coding).*\n?")
_TERMINAL_CODES = bytes.maketrans(b"\a\b\x1b", b"   ")  # chardet takes a coloured log for binary.
_CONTROL_CODES = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]")  # Not spaces or terminal codes.
_DECLARED = 0.95  # chardet's confidence in an encoding that the file names.


def check_encoding(encoding: str) -> None:
    try:
        b"\xff   ".decode(encoding, "ignore")
    except (LookupError, ValueError):
        raise FovealError(f"{encoding!r} is not a text encoding; try one such as cp1252") from None


def check_is_text(label: str, start: bytes) -> None:
    """Refuses a file whose first bytes are binary. They may end inside a character."""
    if not _is_plain_utf8(start, is_whole=False):
        _detect(label, start)


def _is_plain_utf8(data: bytes, is_whole: bool = True) -> bool:
    """Such a file needs no chardet, which takes a fifth of a second to start."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data, final=is_whole)
    except UnicodeDecodeError:
        return False
    return not _CONTROL_CODES.search(data)


def _detect(label: str, data: bytes) -> tuple[str, bool]:
    """Returns the encoding, and whether it is a guess. Refuses what is not text."""
    import chardet

    # chardet judges a code page by the first few thousand bytes, which ASCII must not crowd out.
    whole = data.isascii() or 0 in data
    sample = data if whole else b"".join(_TELLING_LINE.findall(data))
    found = chardet.detect(
        sample.translate(_TERMINAL_CODES),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        max_bytes=len(sample) + 1,
    )
    if found["encoding"] is None:
        known = found["mime_type"] not in (None, "application/octet-stream")
        raise _binary(label, data, found["mime_type"] if known else None)
    name = codecs.lookup(found["encoding"]).name
    is_sure = data.isascii() or name.startswith("utf") or found["confidence"] == _DECLARED
    return name, not is_sure


def decode(
    label: str,
    data: bytes,
    encoding: str | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> str:
    """Returns the text, with line feeds as line ends. A byte order mark overrules `encoding`."""
    guessed = False
    if encoding is None or data.startswith(_BYTE_ORDER_MARKS):
        encoding, guessed = ("utf-8-sig", False) if _is_plain_utf8(data) else _detect(label, data)
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        where = f" at byte {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        raise FovealError(
            f"{label} is not valid {encoding.removesuffix('-sig')}{where}; "
            f"it is damaged, or needs another --encoding"
        ) from None
    if "\0" in text:
        raise _binary(label, data)
    if guessed:
        warn(f"reading {label} as {encoding}; --encoding overrides that")
    if codecs.lookup(encoding).name == "cp1258":  # It writes tone marks apart from their letters.
        text = unicodedata.normalize("NFC", text)
    return with_newlines(text)


def with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def without_pictures(markdown: str) -> str:
    """Drops the bytes of embedded pictures, which would fill a model's window."""
    return _DATA_ADDRESS.sub("data:", markdown)


def _binary(label: str, data: bytes, kind: str | None = None) -> NoTextError:
    if data.startswith(b"GGUF"):  # Given in the place of a document by those who know llama.cpp.
        return NoTextError(f"{label} is a GGUF model, not text")
    clue = kind or (f"byte {data.index(0)} is zero" if 0 in data else "it has control characters")
    return NoTextError(f"{label} is a binary file, not text: {clue}")
