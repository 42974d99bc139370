import random
from itertools import pairwise

import pytest

from foveal.documents.document import Document, paged
from foveal.retrieval.passages import MAX_BYTES, split

PIECES = [
    "word ",
    "x" * 900,
    "漢字" * 90,
    "\n",
    "\n\n",
    ". ",
    "\n# A\n",
    " " * 900,
    "\ndef f():",
    "😀",
]
PROSE = "Some words go here. " * (MAX_BYTES // 36)  # Over half a passage.


def parts(name, text):
    return [(text[x.start : x.stop], x.headings(text)) for x in split(Document(name, text))]


@pytest.mark.parametrize("seed", range(30))
def test_passages_hold_every_visible_character_once_and_stay_on_their_page(seed):
    chance = random.Random(seed)
    texts = ["".join(chance.choices(PIECES, k=chance.randrange(40))) for _ in range(3)]
    for document in (Document("a.md", texts[0]), Document("a.py", texts[1]), paged("a", texts)):
        passages = split(document)
        found = [document.text[x.start : x.stop] for x in passages]
        assert "".join("".join(found).split()) == "".join(document.text.split())
        assert all(0 < len(text.strip()) <= len(text.encode()) <= MAX_BYTES for text in found)
        assert all(a.stop <= b.start for a, b in pairwise(passages))
        for x in passages if document.pages else ():
            assert any(page.start <= x.start < x.stop <= page.stop for page in document.pages)


def test_prose_is_cut_at_headings_and_knows_those_above_it():
    sections = [
        f"# Doors\n\n{PROSE}",
        f"## Locks\n\n```sh\n# no heading\n```\n\n{PROSE}",
        PROSE,
        f"Windows\n=======\n\n{PROSE}",
        f"2.1 Glass\n{PROSE}",
    ]
    headings = ["Doors", "Doors > Locks", "Doors > Locks", "Windows", "Windows > 2.1 Glass"]
    expected = [(text.strip(), x) for text, x in zip(sections, headings, strict=True)]
    assert parts("a.md", "\n\n".join(sections)) == expected


def test_code_is_cut_above_a_definition_and_its_comments():
    body = "        total += 1\n\n" * (MAX_BYTES // 36)
    pieces = [
        f"class Door:\n{body}",
        f"    # Why.\n    @cached\n    def lock(self):\n{body}",
        f"func (d *Door) Open() {{\n{body}",
        f"static int *close_door(int door) {{\n{body}",
    ]
    headings = ["Door", "Door > lock", "Open", "close_door"]
    expected = [(text.rstrip(), x) for text, x in zip(pieces, headings, strict=True)]
    assert parts("a.src", "".join(pieces)) == expected


def test_a_long_paragraph_is_cut_between_sentences():
    assert all(text.endswith("here.") for text, _ in parts("a.txt", PROSE * 9))
