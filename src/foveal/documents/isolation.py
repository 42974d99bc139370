"""Converting a file in a process of its own.

A small file can make a parser take gigabytes or crash, and PDFium is not safe between threads.
"""

import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from typing import IO, Any

from foveal import system
from foveal.documents.kinds import Kind
from foveal.documents.limits import MAX_MEMORY, MAX_SECONDS, MAX_TEXT, NoTextError, TooLargeError
from foveal.documents.readers.dispatch import read
from foveal.documents.readers.errors import too_complex
from foveal.errors import FovealError


def read_isolated(
    label: str,
    file: IO[bytes],
    kind: Kind,
    encoding: str | None,
    seconds: float | None,
    warn: Callable[[str], None],
) -> str | list[str]:
    """Returns the text of a regular file, or that of each page if it has pages."""
    seconds = MAX_SECONDS if seconds is None else seconds
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    # -P keeps a document in the working folder from passing for a module.
    command = [sys.executable, "-P", "-m", __name__, json.dumps([label, kind, encoding])]
    # Python's own allocator could not reuse the memory that the parsers free.
    own = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONMALLOC": "malloc"}
    try:
        child = subprocess.run(
            command, stdin=file, capture_output=True, timeout=seconds, env=os.environ | own
        )
    except subprocess.TimeoutExpired:
        raise FovealError(
            f"{label} takes over {round(seconds, 2):g} seconds to read; give a part of it"
        ) from None
    if system.crashed(child.returncode):  # Native code aborts when it is refused memory.
        raise too_complex(label)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise FovealError(f"the reader of {label} failed: {cause}")
    reply = json.loads(child.stdout)
    if "error" in reply:
        raise (NoTextError if reply["no_text"] else FovealError)(reply["error"])
    if reply["text"] is None:
        raise TooLargeError(label)
    for message in reply["warnings"]:
        warn(message)
    text: str | list[str] = reply["text"]
    return text


def _main() -> None:
    """The child: reads standard input, and prints one JSON object."""
    label, kind, encoding = json.loads(sys.argv[1])
    system.limit_memory(MAX_MEMORY)
    reply: dict[str, Any]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        try:
            text = read(label, sys.stdin.buffer, kind, encoding)
            size = len(text) if isinstance(text, str) else sum(map(len, text))
            reply = {"text": text if size <= MAX_TEXT else None}
            reply["warnings"] = [str(warning.message) for warning in caught]
        except FovealError as error:
            reply = {"error": str(error), "no_text": isinstance(error, NoTextError)}
    sys.stdout.buffer.write(json.dumps(reply, ensure_ascii=False).encode(errors="surrogatepass"))


if __name__ == "__main__":
    _main()
