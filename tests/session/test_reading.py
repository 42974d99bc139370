"""Documents that are read whole, in passages or in parts."""

import json
import random
import re
from itertools import pairwise

import pytest

import foveal
from foveal import progress
from foveal.documents.excerpt import Excerpt
from foveal.errors import FovealError
from foveal.session import parts
from foveal.session.counting import estimate_tokens
from foveal.session.passages import unseen
from foveal.session.prompt import PASSAGES_LEAD, build_prompt

from helpers.sessions import FACTS, WINDOW, ask, filed, library, watch_prompts
from helpers.text import prose

VAULT, SHIP = "Which code opens the zebra vault?", "What is the quokka ship named?"


def test_documents_that_fit_are_read_whole(narrow, prompts):
    documents, tokenizer = library(400), narrow.opened.tokenizer
    answer = ask(foveal.Session(narrow, documents), VAULT)
    assert prompts == [tokenizer.decode(build_prompt(tokenizer, documents, VAULT))]
    assert [excerpt.text for excerpt in answer.excerpts] == [x.text for x in documents]
    own = sum(len(tokenizer.encode(document.text)) for document in documents)
    assert own < answer.read.tokens < answer.prompt_tokens
    assert answer.read.line() == f"Read all {answer.read.tokens} tokens of 3 files."
    assert ask(foveal.Session(narrow), VAULT).read is None


def test_too_long_ones_give_passages_in_order_under_their_places(narrow, prompts):
    documents = library()
    answer = ask(foveal.Session(narrow, documents), f"{SHIP} {VAULT}")
    [prompt], read = prompts, answer.read
    assert PASSAGES_LEAD in prompt
    places = [prompt.index(f"Document: {x.place}\n\n{x.text}") for x in answer.excerpts]
    keys = [(documents.index(x.document), x.start) for x in answer.excerpts]
    assert (places, keys) == (sorted(places), sorted(keys))
    assert FACTS["vault.txt"] in prompt or FACTS["ship.txt"] in prompt
    assert (read.mode, read.is_complete, read.total_files) == ("passages", False, 3)
    assert (read.passages, read.files) == (len(keys), len({key[0] for key in keys}))
    assert WINDOW // 8 < read.tokens <= WINDOW // 2
    total = sum(len(narrow.opened.tokenizer.encode(x.text)) for x in documents)
    assert read.total_tokens == pytest.approx(total, rel=0.05)
    assert re.fullmatch(
        r"Read only \d+ passages? .* of about .* use --parts\.", read.line("--parts")
    )


def test_an_answer_needs_room_too(narrow):
    tokenizer = narrow.opened.tokenizer
    texts = (foveal.Document("a.txt", prose(size)) for size in range(2000, 4000, 20))
    tight = next(x for x in texts if len(build_prompt(tokenizer, [x], "Why?")) > WINDOW - 60)
    session = foveal.Session(narrow, tight)
    options = [
        {"max_new_tokens": 100},
        {"max_new_tokens": 3},
        {"max_new_tokens": 100, "read": "whole"},
    ]
    modes = [ask(session, "Why?", **each).read.mode for each in options]
    assert modes == ["passages", "whole", "whole"]


def test_the_user_chooses_the_mode_and_the_budget(narrow):
    with pytest.raises(FovealError, match=f"window is {WINDOW}"):
        ask(foveal.Session(narrow, library(), read="whole"), VAULT)
    session = foveal.Session(narrow, library(600), passage_tokens=280)
    assert 0 < ask(session, VAULT, read="passages").read.tokens <= 280
    assert session.retry(max_new_tokens=1).read.mode == "passages"
    assert session.retry(max_new_tokens=1, read="parts").read.mode == "parts"
    assert ask(session, VAULT).read.mode == "whole"
    assert ask(foveal.Session(narrow, library(), passage_tokens=10**6), VAULT).new_tokens == 3
    for options, cause in [({"read": "all"}, "read is one of"), ({"passage_tokens": 5}, "64 up")]:
        with pytest.raises(FovealError, match=cause):
            foveal.Session(narrow, **options)
    with pytest.raises(FovealError, match="leaves no room for a passage"):
        ask(foveal.Session(narrow, library()), "\N{SNOWMAN}" * 300)


def test_a_large_library_is_not_tokenised_to_see_that_it_is_large(narrow, monkeypatch):
    tokenizer, sizes = narrow.opened.tokenizer, []
    documents = [filed(f"{number}.txt", number, 20_000) for number in range(10)]
    exact, encode = sum(len(tokenizer.encode(x.text)) for x in documents), tokenizer.encode
    assert estimate_tokens(tokenizer, [x.text for x in documents]) == pytest.approx(exact, rel=0.1)
    monkeypatch.setattr(tokenizer, "encode", lambda text: sizes.append(len(text)) or encode(text))
    assert ask(foveal.Session(narrow, documents), VAULT).read.mode == "passages"
    assert sum(sizes) < 60_000


def test_each_turn_adds_only_new_passages_after_the_cached_turns(narrow, prompts):
    session = foveal.Session(narrow, library(), passage_tokens=280)
    first, again, second = (ask(session, question) for question in (VAULT, VAULT, SHIP))
    assert again.excerpts == first.excerpts == second.excerpts[: len(first.excerpts)]
    assert len(second.excerpts) > len(first.excerpts)
    assert again.cached_tokens >= first.prompt_tokens
    assert second.cached_tokens >= again.prompt_tokens
    assert [prompts[-1].count(x.text) for x in second.excerpts] == [1] * len(second.excerpts)


def test_unseen_text_is_the_chosen_text_less_the_seen():
    chance, documents = random.Random(0), [foveal.Document(name, "x" * 40) for name in "ab"]

    def some():
        cuts = [(x, sorted(chance.sample(range(41), 6))) for x in documents]
        found = [Excerpt(x, *own[at : at + 2]) for x, own in cuts for at in (0, 2, 4)]
        return chance.sample(found, 4)

    def cells(excerpts):
        return [(x.document.name, at) for x in excerpts for at in range(x.start, x.stop)]

    for _ in range(100):
        chosen, seen = some(), some()
        assert cells(unseen(chosen, seen, documents)) == sorted({*cells(chosen)} - {*cells(seen)})


def test_parts_hold_all_text_once_and_within_their_size():
    chance = random.Random(0)
    words = ["a", "bb\n", "ccc. ", "\n\n", " ", "X" * 300, "9" * 40]

    def count(text):
        return len(text) // 4 + 3 * text.count("9")

    for _ in range(30):
        texts = (
            "a" + "".join(chance.choices(words, k=chance.choice([1, 5, 200]))) for _ in "abcde"
        )
        documents = [foveal.Document(str(at), text) for at, text in enumerate(texts)]
        found = parts.split(documents, count, 300)
        assert max(part.tokens for part in found) <= 300
        read = "".join(excerpt.text for part in found for excerpt in part.excerpts)
        assert "".join(read.split()) == "".join("".join(x.text for x in documents).split())


def test_every_part_is_read_and_its_note_reaches_the_answer(narrow, prompts):
    documents, schema, shares = library(), {"enum": ["yes", "no"]}, []
    session = foveal.Session(narrow, documents, read="parts")

    def watch(step):
        if step.name == "Reading every part":
            shares.append(step.done / step.total)

    with progress.listening(watch):
        answer = session.ask("All of it?", schema=schema)
    count = answer.read.parts
    assert (answer.read.is_complete, len(answer.parts), answer.excerpts) == (True, count, ())
    assert f"in {count} parts" in answer.read.line()
    assert f"{answer.read.cut_notes} of which were cut short" in answer.read.line()
    assert all(any(fact in prompt for prompt in prompts[:count]) for fact in FACTS.values())
    for note, prompt in zip(answer.parts, prompts, strict=False):
        assert all(excerpt.text in prompt for excerpt in note.excerpts)
        assert any(note.text.strip() in later for later in prompts[count:])
    assert len(prompts) > count + 2  # The notes did not fit one prompt.
    spans = re.findall(r"Notes on parts? (\d+)-?(\d*):", prompts[-1])
    assert [n for a, b in spans for n in range(int(a), int(b or a) + 1)] == [*range(1, count + 1)]
    assert [json.dumps(schema) in prompt for prompt in prompts].index(True) == len(prompts) - 1
    assert answer.parsed in schema["enum"]
    assert all(a <= b for a, b in pairwise(shares))
    assert (shares[0], shares[-1]) == (0, 1)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_an_interrupted_reading_changes_nothing_and_its_parts_stay_stored(save_tiny, family):
    def interrupt(done, total):
        if done == total and (finished.append(done) or len(finished) == 2):
            raise KeyboardInterrupt

    finished, model = [], foveal.SharedModel(save_tiny(family), weights="float32")
    options = {"read": "parts", "passage_tokens": 200}
    session = foveal.Session(model, library(600), on_progress=interrupt, **options)
    with pytest.raises(KeyboardInterrupt):
        ask(session, "All of it?")
    assert session.turns == ()
    notes = ask(session, "How many?").parts
    lengths = [len(model.opened.tokenizer.encode(note.excerpts[0].text)) for note in notes]
    stored = [note.cached_tokens > length for note, length in zip(notes, lengths, strict=True)]
    assert stored == [True, True] + [False] * (len(notes) - 2)


def test_a_memory_budget_bounds_the_passages(narrow_folder, monkeypatch):
    model = foveal.SharedModel(narrow_folder, weights="float32", cache=False, memory="0.17MB")
    prompts, capacity = watch_prompts(model, monkeypatch), model.engine.capacity
    assert capacity < WINDOW * 3 // 4
    session = foveal.Session(model, library(), passage_tokens=10**6)
    assert all(ask(session, x).prompt_tokens < capacity for x in (VAULT, SHIP))
    assert VAULT not in prompts[-1] or session.turns[-1].dropped
