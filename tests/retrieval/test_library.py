import random
import subprocess
import sys
from itertools import combinations

import pytest

from foveal import progress
from foveal.documents.document import Document, paged
from foveal.documents.excerpt import section
from foveal.retrieval.encoders.embedder import Embedder
from foveal.retrieval.library import Library
from foveal.retrieval.mentions import named_files
from foveal.retrieval.passages import MAX_BYTES

from helpers.files import make

pytestmark = pytest.mark.filterwarnings("error")


def count(text):
    return len(text.split())


def paragraph(*words, seed=0):
    """Fills one passage."""
    filler = random.Random(f"{seed}{words}").choices(range(10, 60), k=MAX_BYTES // 6)
    return " ".join([*words, *(f"w{number}" for number in filler)])


def filler(number, seed=0):
    return "\n\n".join(paragraph(seed=(seed, at)) for at in range(number))


ONE = count(paragraph()) + 12  # A budget that holds one passage, with its heading.


def choose(documents, question, budget=ONE, earlier=()):
    return Library(documents, embedder="none").choose(question, count, budget, earlier)


def test_neighbours_are_joined_but_not_across_pages():
    pair = f"{paragraph('brass')}\n\n{paragraph('brass', 'key')}"
    text = f"{paragraph('key')}\n\n{filler(9)}\n\n{pair}"
    chosen = choose([Document("a", text)], "brass key", 3 * ONE)
    assert [x.place for x in chosen] == ["a, lines 21-23", "a, line 1"]
    assert chosen[0].text == pair
    slides = paged("a", [filler(5), paragraph("brass"), paragraph("brass", "key")])
    assert [x.page for x in choose([slides], "brass key", 2 * ONE)] == [3, 2]


@pytest.mark.parametrize("budget", [0, 3, 30, 200, 777, 2000, 10**6])
def test_the_budget_is_kept_and_mostly_used(budget):
    def uneven(text):  # Joined passages cost more than their parts.
        return count(text) + count(text) ** 2 // 9000

    documents = [Document(name, filler(10, name)) for name in "ab"]
    chosen = Library(documents, embedder="none").choose("w11 w12", uneven, budget)
    spent = sum(uneven(section(x)) for x in chosen)
    assert spent <= budget
    assert spent >= min(budget // 2, 20 * count(paragraph())) or budget < 30
    for a, b in combinations(chosen, 2):
        assert a.document is not b.document or a.stop < b.start or b.stop < a.start


def test_names_and_headings_count():
    documents = [
        Document(
            "a.md", f"# Doors\n\n{filler(2)}\n\n# Windows\n\n{filler(2, 1)}\n\n{paragraph('key')}"
        ),
        Document("b.md", paragraph("key", "key")),
        Document("garage/c.md", paragraph("key", "too")),
    ]
    assert choose(documents, "the key of a window")[0].place == "a.md, line 13"
    assert choose(documents, "the garage's key")[0].document.name == "garage/c.md"


def test_each_file_that_is_named_gets_a_share():
    loud = Document("loud.txt", "\n\n".join(paragraph("key", "price", seed=x) for x in range(9)))
    documents = [loud, Document("a.txt", filler(9)), Document("b.txt", filler(9, 1))]
    chosen = choose(documents, "Compare the key price in loud.txt and b.txt.", 2 * ONE)
    assert [x.document.name for x in chosen] == ["loud.txt", "b.txt"]


@pytest.mark.parametrize(
    ("question", "files"),
    [
        ("Is b/README.md like a\\readme.md?", [[1], [0]]),
        ("What does (readme.md) say?", [[0, 1]]),
        ("Sum up report-2024, then io.py.", [[3], [2]]),
        ("Is io in audio.py or io.pyi? Read report-20245 and the readme.", []),
        ("请看io.py的内容", [[2]]),
    ],
)
def test_a_file_is_named_by_the_end_of_its_path(question, files):
    names = ["x/a/README.md", "x/b/README.md", "x/io.py", "report-2024.pdf"]
    assert named_files(question, names) == files


def test_a_follow_up_leans_on_earlier_questions_without_being_bound_by_them():
    said = [paragraph("price", "price"), paragraph("brass", "price"), paragraph("hinge")]
    documents = [Document("a", f"\n\n{filler(2)}\n\n".join(said))]
    assert said[1] in [x.text for x in choose(documents, "Its price?", 2 * ONE, ["Is it brass?"])]
    assert choose(documents, "Any hinge?", ONE, ["The brass price?"])[0].text == said[2]


def test_nothing_to_choose_from():
    assert choose([], "Why?") == choose([Document("a", " \n")], "Why?") == []


@pytest.fixture(scope="module")
def embedder(encoder_folder):
    return str(encoder_folder("bert", "mean_tokens")[0])


@pytest.fixture
def embedded(monkeypatch):
    """The passages that were embedded."""
    texts, passage = [], Embedder.passage
    monkeypatch.setattr(Embedder, "passage", lambda self, x: texts.append(x) or passage(self, x))
    return texts


def test_meaning_finds_what_words_cannot(embedder):
    # To this model all unknown words mean the same.
    documents = [Document("a", f"{filler(9)}\n\n{'lock ' * count(paragraph())}")]
    assert "lock" not in choose(documents, "latch " * 20)[0].text
    assert "lock" in Library(documents, embedder=embedder).choose("latch " * 20, count, ONE)[0].text


def test_only_a_changed_file_is_embedded_again_and_no_other_folder_counts(
    tmp_path, embedder, embedded
):
    def scores(folder, **options):
        embedded.clear()
        ranking = Library([tmp_path / folder], embedder=embedder, **options).prepare()
        return list(ranking.scores("w11 secret"))

    cache = tmp_path / "cache"
    make(tmp_path, {"f/a": filler(20), "f/b": paragraph("secret"), "g/a": filler(5, 1)})
    alone = scores("f")
    assert (len(embedded), cache.exists()) == (21, False)
    scores("g", cache=cache)
    assert scores("f", cache=cache) == scores("f", cache=cache) == alone
    assert embedded == []
    make(tmp_path, {"f/b": filler(2, 2)})
    edited = scores("f", cache=cache)
    assert len(embedded) == 2
    assert edited == scores("f")
    assert scores("f", cache=cache, exclude="b") == scores("f", exclude="b") != edited[:20]


def test_an_interrupted_build_resumes(tmp_path, embedder, embedded):
    def interrupt(step):
        if step.name == "Indexing" and step.done and not step.is_over:
            raise KeyboardInterrupt

    documents = [Document(f"{number}", paragraph(seed=number)) for number in range(20)]
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        Library(documents, cache=tmp_path, embedder=embedder).prepare()
    assert 0 < len(embedded) < 20
    Library(documents, cache=tmp_path, embedder=embedder).prepare()
    assert len(embedded) == len(set(embedded)) == 20


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("model.safetensors", "cut short", "its files are faulty"),
        ("config.json", '{"model_type": "t5"}', "it is no plain BERT"),
        ("1_Pooling/config.json", "{}", "neither its first token's nor the mean"),
    ],
)
def test_a_model_that_cannot_be_used_leaves_the_words(encoder_folder, file, text, cause):
    folder, _ = encoder_folder("bert")
    (folder / file).write_text(text)
    library = Library([Document("a", f"{filler(3)}\n\n{paragraph('key')}")], embedder=str(folder))
    with pytest.warns(UserWarning, match=f"by words alone.*{cause}"):
        assert library.choose("key", count, ONE)[0].lines == (7, 7)


def test_a_model_that_cannot_be_fetched_leaves_the_words(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="without no/model: it cannot be downloaded"):
        assert Library([Document("a", "Key.")], embedder="no/model").choose("key", count)


def test_a_later_question_imports_nothing_heavy(tmp_path, embedder, monkeypatch):
    cached = f"{embedder}/config.json"
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: cached)
    Library([Document("a", "w1")], cache=tmp_path, embedder="our/model").prepare()
    program = f"""
import pathlib, sys
from foveal import Document
from foveal.retrieval.library import Library
cache = pathlib.Path({str(tmp_path)!r})
assert Library([Document("a", "w1")], cache=cache, embedder="our/model").choose("w1", len)
assert not {{"torch", "transformers", "huggingface_hub"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_the_index_keeps_no_word_of_a_text_that_it_could_not_erase(tmp_path):
    documents = [Document("a.md", "# Layoffs\n\nMarigold"), Document("a.py", "def bribe():\n  ...")]
    for _ in ("made", "found"):
        index = Library(documents, cache=tmp_path, embedder="none").prepare().index
        assert [index.text(n).partition("\n")[0] for n in (0, 1)] == ["a.md Layoffs", "a.py bribe"]
    stored = next(tmp_path.rglob("*.sqlite")).read_bytes()
    assert [word for word in (b"Layoffs", b"Marigold", b"bribe") if word in stored] == []
