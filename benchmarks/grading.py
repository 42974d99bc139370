"""The questions of choosing.py, their documents, and the grade of an answer."""

import hashlib
import math
import re
import sysconfig
import tomllib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from foveal.documents.document import Document

Grade = Literal["right", "wrong", "invented", "declined"]

_TELLS = (
    "say|said|stat(e|ing)|mention|specif|provid|contain|includ|giv(e|ing)|list|indicat|nam(e|ing)|"
    "defin|detail|disclos|identif|discuss|address|cover|answer|found|find|know|determin"
)
_DECLINES = re.compile(
    rf"(\bnot|n't|cannot|unable to) (\w+ ){{0,2}}({_TELLS})"
    r"|\bno (\w+ ){0,2}(mention|information|details|indication|reference|answer)"
    r"|\bno [^,;]{0,60} (mentioned|specified|stated|given|provided|listed)"
    r"|\b(unspecified|unknown)\b",
    re.IGNORECASE,
)
_RESTATES = re.compile("The question (asks|is asking)")


@dataclass(frozen=True)
class Question:
    ask: str
    answer: str | None = None  # A pattern, or None if the document does not answer.


@dataclass(frozen=True)
class Quiz:
    document: Document
    questions: list[Question]


def read_quizzes(path: Path, which: str) -> list[Quiz]:
    """The documents of one set in a questions file, each with its questions."""
    return [
        Quiz(_document(entry), [Question(**question) for question in entry["questions"]])
        for entry in tomllib.loads(path.read_text("utf-8"))["documents"]
        if entry["set"] == which
    ]


def grade(question: Question, text: str) -> Grade:
    """An answer that holds the fact is right, whatever else it says."""
    text = re.sub(r"[*`\\]", "", text).replace("\u2019", "'")
    if question.answer and re.search(question.answer, text, re.IGNORECASE):
        return "right"
    # Only the first sentence counts, since a doubt that follows a claim does not take it back.
    sentences = re.split(r"(?<=[.!?])\s+|\n\n", text.strip())
    if _DECLINES.search(next((x for x in sentences if not _RESTATES.match(x)), "")):
        return "declined"
    return "wrong" if question.answer else "invented"


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    z = 1.96
    middle = successes + z * z / 2
    half = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    return max(0, middle - half) / (trials + z * z), min(1, (middle + half) / (trials + z * z))


def _document(entry: dict[str, Any]) -> Document:
    problem = f"the questions about {entry['name']} need {entry['needs']}"
    root = Path(sysconfig.get_path("stdlib"))
    if "package" in entry:
        try:
            root = Path(str(metadata.distribution(entry["package"]).locate_file("")))
        except metadata.PackageNotFoundError:
            raise SystemExit(f"{problem}, which is not installed") from None
    path = next(root.glob(entry["path"]), None)
    if path is None:
        raise SystemExit(f"{problem}: there is no {root / entry['path']}")
    text = path.read_text("utf-8")
    text = text[text.find(entry.get("start", "")) :]
    if "stop" in entry:
        text = text.partition(entry["stop"])[0]
    if (digest := hashlib.sha256(text.encode()).hexdigest()) != entry["sha256"]:
        raise SystemExit(f"{problem}: the passage in {path} is another, with SHA-256 {digest}")
    return Document(entry["name"], text)
