import json
from pathlib import Path

import pytest

import foveal
from foveal.documents.store import Store

from helpers.text import prose

pytestmark = pytest.mark.pretrained


@pytest.fixture
def ask(run, folder):
    Path("a.txt").write_text(prose(2500))
    command = ["ask", "a.txt", "--model", folder, "--max-new-tokens", 4, "--json", "-q"]
    return lambda *arguments: json.loads(run(*command, *arguments).out)


def test_a_second_question_is_cached_and_answered_alike(ask, store):
    cold = ask("How?", "--no-cache")
    assert not store.exists()
    first, warm = ask("Why?"), ask("How?")
    assert first["cached_tokens"] == ask("How?", "--no-cache")["cached_tokens"] == 0
    assert warm["prompt_tokens"] - warm["cached_tokens"] < 10
    assert warm["answer"] == cold["answer"]
    Path("a.txt").write_text(prose(2500), "utf-16", newline="\r\n")
    assert ask("How?")["cached_tokens"] == warm["prompt_tokens"] - 1


def test_list_and_clear(run, ask, folder, store):
    assert json.loads(run("cache", "list", "--json").out)["models"] == []
    tokens = ask("Why?")["prompt_tokens"] - 1
    ask("Why?", "--threshold", 0)
    size = sum(file.stat().st_size for file in store.iterdir())
    for name in ("chat-history", "not ours"):
        (store / name).touch()
    listed = json.loads(run("cache", "list", "--json").out)
    assert (listed["folder"], listed["bytes"], listed["limit"]) == (str(store), size, 10**10)
    rows = [(row["model"], row["threshold"], row["tokens"]) for row in listed["models"]]
    assert rows == [(str(folder), 0, tokens), (str(folder), 0.01, tokens)]
    assert f" {tokens} " in run("cache", "list").out
    assert "nothing is stored for other" in run("cache", "clear", "--model", "other").err[0]
    [prepared] = listed["prepared"]
    on_disk = sum(file.stat().st_size for file in store.parent.glob("models-v3/*/*"))
    assert (prepared["model"], prepared["weights"], prepared["bytes"]) == (
        str(folder),
        "rot8",
        on_disk,
    )
    assert f" {on_disk / 1e6:.1f} MB of prepared models" in run("cache", "list").out
    assert json.loads(run("cache", "clear", "--model", folder, "--json").out) == {
        "freed_bytes": size + on_disk
    }
    assert ask("Why?")["cached_tokens"] == 0
    assert run("cache", "clear").code == 0
    assert [file.name for file in store.iterdir()] == ["not ours"]
    assert not list(store.parent.glob("models-v3/*"))


def test_one_prepared_model_is_cleared_by_any_path_to_it(run, small_folder, save_tiny):
    other = save_tiny()
    for model in (small_folder, other):
        foveal.Session(model, cache=False).read()
    Path("link").symlink_to(small_folder)
    assert run("cache", "clear", "--model", "link").code == 0
    listed = json.loads(run("cache", "list", "--json").out)
    assert [row["model"] for row in listed["prepared"]] == [str(other)]


@pytest.mark.parametrize("flags", [[], ["--index"]])
def test_the_index_is_listed_and_cleared(run, store, flags):
    Path("a.pdf").touch()
    store.mkdir()
    (store / "chat-history").touch()
    with Store(store.parent) as index:
        index.put("key", b"text", Path("a.pdf").absolute())
    size = sum(file.stat().st_size for file in index.path.iterdir())
    listed = json.loads(run("cache", "list", "--json").out)["index"]
    assert listed == {"folder": str(index.path), "documents": 1, "bytes": size}
    assert json.loads(run("cache", "clear", "--json", *flags).out) == {"freed_bytes": size}
    assert not list(index.path.iterdir())
    assert (store / "chat-history").exists() == bool(flags)


def test_the_limit_is_read_from_the_environment(run, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE_SIZE", "1.5 gb")
    assert json.loads(run("cache", "list", "--json").out)["limit"] == 1_500_000_000
    monkeypatch.setenv("FOVEAL_CACHE_SIZE", "lots")
    assert "FOVEAL_CACHE_SIZE takes a size" in run("cache", "list").err[0]
