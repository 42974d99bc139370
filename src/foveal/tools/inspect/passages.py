"""Turns an answer's sources from positions in the prompt into places in the document's text."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from foveal import probe
from foveal.documents.sentences import sentences

PASSAGES = 5
_LONGEST = 400  # Characters in a passage.
_FAINTEST = 0.1  # Of the strongest passage's weight.
_LEAST = 0.001  # A smaller weight is not worth listing.


@dataclass(frozen=True)
class Place:
    """A range of characters in the document."""

    start: int
    end: int
    text: str
    weight: float  # Its share of all that a token read; for a passage, the answer's mean.


@dataclass(frozen=True)
class Token:
    text: str  # Empty if it only begins a character.
    sources: list[Place]


@dataclass(frozen=True)
class Reply:
    question: str
    text: str
    finish_reason: str
    tokens: list[Token]
    passages: list[Place]


def attribute(
    trace: probe.Trace, text: str, spans: Mapping[int, tuple[int, int]], pieces: list[str]
) -> tuple[list[Token], list[Place]]:
    """spans: the characters of each prompt position in the document; pieces: the answer's tokens"""
    if not spans or not pieces:
        return [Token(piece, []) for piece in pieces], []
    found = probe.sources(trace, within=range(min(spans), max(spans) + 1))

    def place(start: int, end: int, weight: float) -> Place:
        return Place(start, end, text[start:end], rounded(weight))

    tokens = []
    for piece, positions, weights in zip(pieces, found.positions, found.weights, strict=False):
        pairs = zip(positions.tolist(), weights.tolist(), strict=True)
        listed = [place(*spans[at], w) for at, w in pairs if at in spans and w >= _LEAST]
        tokens.append(Token(piece, listed))
    ranges, total = list(sentences(text, _LONGEST)), (found.total / len(found.weights)).tolist()
    starts, scores = [start for start, _ in ranges], Counter[int]()
    for position, (_, end) in spans.items():
        # By its end, since a token may begin with the space before a sentence.
        scores[max(bisect_right(starts, end - 1) - 1, 0)] += total[position]
    best = scores.most_common(PASSAGES)
    least = max(_FAINTEST * best[0][1], _LEAST)
    return tokens, [place(*ranges[number], score) for number, score in best if score >= least]


def rounded(value: float) -> float:
    """JSON would print float32's noise to 17 digits."""
    return float(f"{value:.6g}")
