import os
import random
import sqlite3
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from foveal.documents import files, store
from foveal.documents.sources import read_documents
from foveal.documents.store import Store

from helpers.documents import draw, pdf
from helpers.files import full_disk, make

VALUES = {f"key {number}": bytes([number]) * 3000 for number in range(8)}


def put(root, values=VALUES):
    with Store(root) as kept:
        for key, value in values.items():
            kept.put(key, value)
    return kept.path / "index.sqlite"


def found(root, keys=VALUES):
    with Store(root) as kept:
        return {key: value for key in keys if (value := kept.get(key))}


def test_the_index_is_private_and_can_be_listed_and_cleared(tmp_path):
    assert Store(tmp_path).usage().bytes == 0
    assert found(tmp_path) == {}
    assert not any(tmp_path.iterdir())
    file = put(tmp_path)
    assert found(tmp_path) == VALUES
    assert [path.stat().st_mode & 0o777 for path in (file.parent, file)] == [0o700, 0o600]
    assert Store(tmp_path).usage().bytes == file.stat().st_size
    Store(tmp_path).clear()
    assert found(tmp_path) == {}


@pytest.mark.filterwarnings("ignore:cannot keep the index")
def test_damage_is_only_ever_a_miss(tmp_path):
    file = put(tmp_path)
    good, chance, misses = file.read_bytes(), random.Random(0), 0
    for trial in range(60):
        at = chance.randrange(len(good)) if trial % 2 else chance.randrange(0, len(good), 4096)
        rest = b"" if trial % 7 == 0 else chance.randbytes(9) + good[at + 9 :]
        file.write_bytes(good[:at] + rest)
        values = found(tmp_path)
        assert values.items() <= VALUES.items()
        misses += values != VALUES
        put(tmp_path)
    assert misses > 20
    file.write_bytes(b"no database" * 100)
    assert found(tmp_path) == {}
    put(tmp_path)
    assert found(tmp_path) == VALUES


def test_what_was_used_longest_ago_goes_first(tmp_path, monkeypatch):
    put(tmp_path)
    monkeypatch.setattr(store, "MAX_BYTES", 10_000)
    monkeypatch.setattr(store, "_USE_SECONDS", 0)
    found(tmp_path, ["key 2"])
    file = put(tmp_path, {"key 0": VALUES["key 0"]})
    assert set(found(tmp_path)) == {"key 0", "key 2", "key 7"}
    assert file.stat().st_size < 30_000


def test_writers_at_once_lose_nothing(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda item: put(tmp_path, dict([item])), VALUES.items()))
    assert found(tmp_path) == VALUES


def test_an_index_that_cannot_be_written_gives_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot keep the index"):
        put(tmp_path / "file")
    file = put(tmp_path)
    with pytest.warns(UserWarning, match="cannot keep the index"), full_disk():
        put(tmp_path, {"more": bytes(99_000)})
    monkeypatch.setattr(store, "_BUSY_SECONDS", 0.01)
    with closing(sqlite3.connect(file)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert found(tmp_path) == {}
    assert found(tmp_path) == VALUES


@pytest.fixture
def read_folder(tmp_path, monkeypatch):
    """Returns the documents, the warnings, and the names of the files that were read."""
    monkeypatch.setattr(files, "_SETTLED_SECONDS", 0)
    opened, contents_of = [], files.contents_of

    def spy(label, *rest, **options):
        opened.append(os.path.basename(label))  # noqa: PTH119
        return contents_of(label, *rest, **options)

    def read_folder(**options):
        opened.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            documents = read_documents([tmp_path / "f"], cache=tmp_path / "cache", **options)
        described = [(x.name, x.text, x.pages, x.has_lines) for x in documents]
        return described, [str(warning.message) for warning in caught], list(opened)

    monkeypatch.setattr(files, "contents_of", spy)
    return read_folder


def test_a_file_is_read_once_and_its_warnings_are_repeated(tmp_path, read_folder):
    drawing = "0 0 99 99 re f"
    contents = {"a.pdf": pdf(drawing, draw("Two.")), "b.ini": "password = hunter42", "c": bytes(9)}
    make(tmp_path / "f", contents)
    documents, messages, opened = read_folder()
    assert (len(documents), len(messages), opened) == (2, 3, list(contents))
    assert read_folder() == (documents, messages, [])
    assert Store(tmp_path / "cache").usage().documents == 3
    assert b"hunter42" not in next(tmp_path.rglob("*.sqlite")).read_bytes()


def test_the_index_forgets_what_the_files_no_longer_say(tmp_path, read_folder):
    make(tmp_path / "f", {"a": "first", "b": "erased", "c": "steady"})
    read_folder()
    before = (tmp_path / "f/a").stat()
    while (tmp_path / "f/a").stat().st_ctime_ns == before.st_ctime_ns:
        (tmp_path / "f/a").write_text("other")
    os.utime(tmp_path / "f/a", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "f/b").unlink()
    documents, _, opened = read_folder()
    assert ([x[1] for x in documents], opened) == (["other", "steady"], ["a"])
    stored = next(tmp_path.rglob("*.sqlite")).read_bytes()
    assert [word in stored for word in (b"first", b"erased", b"other")] == [False, False, True]
    assert read_folder(encoding="cp1252")[2] == ["a", "c"]


def test_a_file_that_has_only_just_been_written_is_not_kept(tmp_path, read_folder, monkeypatch):
    monkeypatch.setattr(files, "_SETTLED_SECONDS", 60)
    make(tmp_path / "f", {"a": "text"})
    assert read_folder()[2] == read_folder()[2] == ["a"]


@pytest.mark.parametrize(("text", "settling"), [("", 0), ("a longer text", 60)])
def test_old_text_is_erased_even_if_the_new_is_not_kept(
    tmp_path, read_folder, monkeypatch, text, settling
):
    make(tmp_path / "f", {"a": "regretted", "b": "steady"})
    read_folder()
    monkeypatch.setattr(files, "_SETTLED_SECONDS", settling)
    (tmp_path / "f/a").write_text(text)
    assert read_folder()[2] == read_folder()[2] == ["a"]
    assert b"regretted" not in next(tmp_path.rglob("*.sqlite")).read_bytes()
