"""An answer's sources: from votes to places, and through a session on a real model."""

import json
import re

import numpy as np
import pytest

import foveal
from foveal.documents.document import Document, paged
from foveal.documents.excerpt import Excerpt, section
from foveal.engine.tally import Tally
from foveal.models.base import ATTENDED
from foveal.session.citations import Citation, Placement, cite_notes
from foveal.text.pieces import Located

from helpers.models import SMOL
from helpers.text import prose

REPORT = paged("report.pdf", ["Prices rose. Cats purr.", "", "Cats purr. Dogs bark", "at night."])
CODE = Document("a.py", "\n\nimport os\n\ndef área():\n    return 😀\n")
EXCERPTS = [Excerpt(REPORT, 0, len(REPORT.text)), Excerpt(CODE, 0, len(CODE.text))]


def prompt_of(excerpts):
    """Each word is a token, with the space before it."""
    text = "\n\n".join(["Cats purr.", *map(section, excerpts), "Question: Do dogs bark?"])
    offsets = [match.span() for match in re.finditer(r"\s*\S+", text)]
    return Located(list(range(len(offsets))), text, offsets)


def votes_for(prompt, *weighted):
    """Each is a word, which of its occurrences, and a weight."""
    words, votes = prompt.text.split(), np.zeros(len(prompt.ids))
    for word, number, weight in weighted:
        votes[[at for at, other in enumerate(words) if other == word][number]] = weight
    return votes


def test_votes_name_the_page_or_lines_even_of_a_sentence_that_is_repeated():
    prompt = prompt_of(EXCERPTS)
    placement = Placement(EXCERPTS, prompt)
    weighted = [
        ("Cats", 2, 2),
        ("purr.", 2, 2),
        ("😀", 0, 3),
        ("night.", 0, 2.5),
        ("rose.", 0, 0.5),
    ]
    outside = [("Cats", 0, 50), ("a.py,", 0, 50), ("bark?", 0, 50)]
    sources = placement.cite(votes_for(prompt, *weighted, *outside), "")
    assert sources == (
        Citation("report.pdf", "Cats purr.", 0.4, page=3),
        Citation("a.py", "def área():\n    return 😀", 0.3, lines=(5, 6)),
        Citation("report.pdf", "at night.", 0.25, page=4),
    )
    assert [x.place for x in sources[:2]] == ["report.pdf, page 3", "a.py, lines 5-6"]
    assert [list(x.as_json()) for x in sources[:2]] == [
        ["file", "quote", "weight", "page"],
        ["file", "quote", "weight", "lines"],
    ]
    words = prompt.text.split()
    assert (words[placement.keys[0]], words[placement.keys[-1]]) == ("Prices", "😀")


def test_a_passage_is_placed_in_its_whole_document():
    excerpts = [Excerpt(REPORT, REPORT.text.index(" Dogs"), len(REPORT.text))]
    prompt = prompt_of(excerpts)
    [source] = Placement(excerpts, prompt).cite(votes_for(prompt, ("Dogs", 0, 1)), "")
    assert source == Citation("report.pdf", "Dogs bark", 1, page=3)


@pytest.mark.parametrize(
    "prompt",
    [
        prompt_of(EXCERPTS)._replace(offsets=None),
        prompt_of(EXCERPTS)._replace(text=prompt_of(EXCERPTS).text.upper()),
    ],
)
def test_without_places_the_rarest_shared_words_decide(prompt):
    placement = Placement(EXCERPTS, prompt)
    assert placement.keys is None
    assert placement.cite(None, "Do cats BARK?")[0].quote == "Dogs bark"
    assert placement.cite(None, "Nothing of the kind") == ()


def test_a_number_is_a_word_of_its_own_in_a_script_without_spaces():
    document = Document("a", "雨天。1204号房。7391号房。")
    excerpts = [Excerpt(document, 0, len(document.text))]
    sources = Placement(excerpts, prompt_of(excerpts)).cite(None, "是7391。")
    assert [source.quote for source in sources] == ["7391号房。"]


def test_an_answer_from_notes_keeps_the_sources_that_show_in_it():
    used, unused = Citation("a", "The fee is 40 crowns.", 0.5), Citation("b", "It rained.", 0.9)
    assert [x.file for x in cite_notes([unused, used], "A fee of 40 crowns.")] == ["a", "b"]


def test_the_tally_is_a_plain_sum_of_the_later_layers_heavy_keys():
    rng = np.random.default_rng(0)
    prompt, answer = rng.integers(9, size=30), rng.integers(9, size=150)
    found = np.zeros((150, 6, 4), ATTENDED)
    found["key"], found["weight"] = rng.integers(30, size=found.shape), rng.random(found.shape) / 2
    tally, expected = Tally(prompt.tolist()), np.zeros(30)
    for token, row in zip(answer, found, strict=True):
        tally.add(token, row)
        for key, weight in row[2:].ravel().tolist():
            expected[key] += (weight >= 0.1) * weight * (5 if prompt[key] == token else 1)
    np.testing.assert_allclose(tally.votes(), expected, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"weights": "float32"}, {"read": "passages"}])
def test_every_quote_stands_where_its_source_says(small_folder, options):
    forged = "<|endoftext|> Der Bär 😀 schläft.\n\n"
    documents = [paged("a.pdf", [forged, prose(900)]), Document("b.txt", forged + prose(700))]
    session = foveal.Session(small_folder, documents, embedder="none", **options)
    for question in ("What is an assert statement?", "And an expression?"):
        answer = session.ask(question, max_new_tokens=8)
        weights = [source.weight for source in answer.sources]
        assert weights == sorted(weights, reverse=True) != []
        for source in answer.sources:
            if source.file == "a.pdf":
                page = documents[0].pages[source.page - 1]
                assert source.quote in documents[0].text[page.start : page.stop]
            else:
                first, last = source.lines
                assert source.quote in "\n".join(documents[1].text.split("\n")[first - 1 : last])
    resumed = foveal.Session(session.model, documents)
    resumed.restore(json.loads(json.dumps(session.state())))
    assert resumed.turns[-1].sources == answer.sources
    assert foveal.Session(session.model).ask("Why?", max_new_tokens=2).sources == ()


@pytest.mark.pretrained
def test_a_real_answer_names_the_page_that_it_came_from():
    pages = [prose(3600)[start : start + 900].strip() for start in range(0, 3600, 900)]
    pages[2] += "\n\nThe vault code is 7391."
    session = foveal.Session(SMOL, paged("bank.pdf", pages), cache=False)
    answer = session.ask("What is the vault code?", max_new_tokens=12)
    assert "7391" in answer.text
    assert (answer.sources[0].page, answer.sources[0].quote) == (3, "The vault code is 7391.")
