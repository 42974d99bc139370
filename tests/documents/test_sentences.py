import random

import pytest

from foveal.documents.sentences import sentences


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (' It is 3.5 m.\nIs "it?" Yes', ["It is 3.5 m.", 'Is "it?"', "Yes"]),
        (
            "1. Ask Dr. J. Li, e.g. now.\n 2. Go. 3. ",
            ["1. Ask Dr. J. Li, e.g. now.", "2. Go.", "3."],
        ),
        ("Plan A.\n\n4.\n\nFive", ["Plan A.", "4.", "Five"]),
        ("Title\n \nOne\nline", ["Title", "One\nline"]),
        ("\u65e5\u3002\u672c", ["\u65e5\u3002", "\u672c"]),
        ("a" * 300 + "\n" + "b c" * 100, ["a" * 300, "b c" * 100]),
    ],
)
def test_sentences(text, expected):
    assert [text[a:b] for a, b in sentences(text, 400)] == expected


@pytest.mark.parametrize("seed", range(20))
def test_sentences_are_short_and_cover_the_text_once(seed):
    rng = random.Random(seed)
    text = "".join(rng.choice("ab. \n") * rng.choice([1, 1, 2, 450]) for _ in range(40))
    pieces = [text[a:b] for a, b in sentences(text, 400)]
    assert all(0 < len(piece) <= 400 and piece == piece.strip() for piece in pieces)
    assert "".join("".join(pieces).split()) == "".join(text.split())
