"""Converting a file in a process of its own.

A small file can make a parser take gigabytes or crash, and PDFium is not safe between threads.
"""

import json
import os
import re
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from typing import IO, Any

from foveal import system
from foveal.documents.kinds import Kind
from foveal.documents.limits import MAX_MEMORY, MAX_SECONDS, MAX_TEXT, NoTextError, TooLargeError
from foveal.documents.readers.dispatch import read
from foveal.documents.readers.errors import too_complex
from foveal.errors import FovealError
from foveal.progress import Step, listening

# The child's own lines. Anything else is a library's complaint, or a traceback.
_PAGES, _REPLY = re.compile(rb"pages (\d+) (\d+)\n"), b"reply "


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
    with Step(f"Reading {label}", unit="pages") as step:
        status, last_line = _run(command, file, os.environ | own, seconds, step)
    if status is None:
        raise FovealError(
            f"{label} takes over {round(seconds, 2):g} seconds to read; give a part of it"
        )
    if system.crashed(status):  # Native code aborts when it is refused memory.
        raise too_complex(label)
    if status:
        cause = last_line.decode(errors="replace").strip()
        raise FovealError(f"the reader of {label} failed: {cause}")
    reply = json.loads(last_line.removeprefix(_REPLY))
    if "error" in reply:
        raise (NoTextError if reply["no_text"] else FovealError)(reply["error"])
    if reply["text"] is None:
        raise TooLargeError(label)
    for message in reply["warnings"]:
        warn(message)
    text: str | list[str] = reply["text"]
    return text


def _run(
    command: list[str], file: IO[bytes], environment: dict[str, str], seconds: float, step: Step
) -> tuple[int | None, bytes]:
    """Returns the exit status, or None if time ran out, and the reply or else the last line."""
    last, is_late = b"", threading.Event()
    with subprocess.Popen(
        command, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
    ) as child:

        def stop() -> None:
            is_late.set()
            child.kill()

        (timer := threading.Timer(seconds, stop)).start()
        try:
            for line in child.stdout or ():
                if pages := _PAGES.fullmatch(line):
                    step.update(int(pages[1]), int(pages[2]))
                elif line.strip() and not last.startswith(_REPLY):
                    last = line
            child.wait()
        finally:
            timer.cancel()
            child.kill()  # After Ctrl-C.
    return None if is_late.is_set() else child.returncode, last


def _say(line: bytes) -> None:
    sys.stdout.buffer.writelines([b"\n", line, b"\n"])
    sys.stdout.buffer.flush()


def _main() -> None:
    """The child: reads standard input, and prints its progress and one JSON object."""
    label, kind, encoding = json.loads(sys.argv[1])
    system.limit_memory(MAX_MEMORY)
    reply: dict[str, Any]
    reporting = listening(lambda step: _say(f"pages {step.done} {step.total}".encode()))
    with reporting, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        try:
            text = read(label, sys.stdin.buffer, kind, encoding)
            size = len(text) if isinstance(text, str) else sum(map(len, text))
            reply = {"text": text if size <= MAX_TEXT else None}
            reply["warnings"] = [str(warning.message) for warning in caught]
        except FovealError as error:
            reply = {"error": str(error), "no_text": isinstance(error, NoTextError)}
    _say(_REPLY + json.dumps(reply, ensure_ascii=False).encode(errors="surrogatepass"))


if __name__ == "__main__":
    _main()
