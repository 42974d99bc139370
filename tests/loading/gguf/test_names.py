"""Paths, split files, the Hub and Ollama's store all lead to a model that is prepared once."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest

import foveal
from foveal.errors import FovealError
from foveal.loading.gguf import ollama
from foveal.loading.gguf.names import choose_file
from foveal.loading.opened import open_model

from helpers.gguf_files import GgufFile, varied
from helpers.hub import serving


@pytest.fixture
def expected(file, tmp_path, logits, loads):
    result = logits(file.write(tmp_path / "plain.gguf"))
    loads.clear()
    return result


def test_a_file_is_prepared_once_and_again_if_it_changes(
    file, words, path, logits, loads, prepared, monkeypatch
):
    first = logits(file.write(path))
    monkeypatch.chdir(path.parent)
    assert np.array_equal(logits(path.name), first)
    assert len(loads) == 1
    [copy] = prepared.iterdir()
    assert (copy / "weights.bin").stat().st_size < path.stat().st_size
    GgufFile(varied(), words, "Q4_0").write(path)
    assert not np.allclose(logits(path), first, atol=0.1)
    assert len(loads) == 2
    assert not copy.exists()


def test_neither_a_prepared_file_nor_a_refused_one_imports_torch(file, path, logits):
    logits(file.write(path))
    path.with_name("cut.gguf").write_bytes(path.read_bytes()[:-1])
    code = """
import sys, foveal
foveal.Session("model.gguf").read()
try:
    foveal.Session("cut.gguf")
except ValueError as error:
    print("truncated" in str(error), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=path.parent) == b"True False\n"


def test_a_file_needs_no_suffix(file, tmp_path, logits, expected):
    assert np.array_equal(logits(file.write(tmp_path / "blob")), expected)


def test_a_split_file_by_any_part(file, path, logits, loads, expected):
    first = file.write(path, split_max_tensors=8)
    _, second, third = parts = sorted(path.parent.glob("model-*-of-00003.gguf"))
    assert all(np.array_equal(logits(part), expected) for part in parts)
    assert len(loads) == 1
    third.touch()
    logits(first)
    assert len(loads) == 2

    third.replace(second)
    with pytest.raises(FovealError, match=f"there is no file {third}"):
        open_model(str(first), "rot8")
    third.write_bytes(second.read_bytes())
    with pytest.raises(FovealError, match=f"{second.name} is part 3 of 3"):
        open_model(str(first), "rot8")
    with pytest.raises(FovealError, match="is part 1 of 3"):
        open_model(str(first.replace(path)), "rot8")


FILES = ["m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", "m.q4_k_m.gguf", "m-Q4_K_S.gguf"]
FILES += ["Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "m-Q6_K.txt"]
FILES += ["a-Q2_K.gguf", "b-Q2_K.gguf"]


def test_a_tag_chooses_one_file():
    chosen = {"f16": 1, "Q4_K_M": 3, "q8_0": 6, FILES[5]: 6, "b-Q2_K.gguf": 9}
    assert [choose_file(FILES, tag) for tag in chosen] == [FILES[i] for i in chosen.values()]
    assert choose_file([*FILES, "m-F16-00001-of-00002.gguf"], "F16") == "m-F16.gguf"
    for tag in ("Q4_K", "Q6_K"):
        with pytest.raises(FovealError, match=f"no GGUF file fits {tag}; .* m-Q4_K_S.gguf"):
            choose_file(FILES, tag)
    with pytest.raises(FovealError, match=r"several files.*a-Q2_K\.gguf, b-Q2_K\.gguf"):
        choose_file(FILES, "Q2_K")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as served:
        yield served


def test_a_hub_model_downloads_once(hub, file, words, logits, loads, expected):
    folder, requests = hub
    (folder / "Q4_0").mkdir()
    file.write(folder / "Q4_0/m-Q4_0.gguf", split_max_tensors=12)
    GgufFile(varied(), words, "Q8_0").write(folder / "m-Q8_0.gguf")
    assert np.array_equal(logits("us/model:q4_0"), expected)
    assert not any("Q8_0" in request for request in requests)
    assert not np.allclose(logits("us/model:Q8_0"), expected, atol=0.1)

    requests.clear()
    assert np.array_equal(logits("us/model:q4_0"), expected)
    assert len(loads) == 2
    assert foveal.load("us/model:Q4_0").name_or_path == "us/model:Q4_0"
    assert not requests

    next(folder.parent.glob("hub/*/snapshots/*/Q4_0/*-00002-of-*")).unlink()  # An unfinished one.
    assert np.array_equal(logits("us/model:q4_0"), expected)


def test_what_the_hub_lacks(hub, file):
    file.write(hub[0] / "m-Q4_0.gguf")
    with pytest.raises(FovealError, match=r"no GGUF file fits Q5_0; .* has m-Q4_0\.gguf"):
        open_model("us/model:Q5_0", "rot8")
    with pytest.raises(FovealError, match="did not give the files of us/other"):
        open_model("us/other:Q4_0", "rot8")


def pull(store, name, file, *layers):
    """Lays out a model as `ollama pull` does."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    blob = file.write(store / "blobs/partial")
    digest = hashlib.sha256(blob.read_bytes()).hexdigest()
    blob.rename(store / f"blobs/sha256-{digest}")
    manifest = store / "manifests" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    entries = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind in layers or ("template", "model", "params")
    ]
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": entries}))
    return manifest


@pytest.fixture
def ollama_store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


def test_ollamas_store_is_only_read(ollama_store, file, words, logits, loads, expected):
    def stamps():
        return {path: path.stat().st_ctime_ns for path in ollama_store.rglob("*")}

    pull(ollama_store, "registry.ollama.ai/library/tiny1.5/latest", file)
    pull(ollama_store, "registry.ollama.ai/me/tiny/1b", file)
    pull(ollama_store, "huggingface.co/us/model/Q4_0", file)
    before = stamps()
    for name in ("tiny1.5:latest", "ollama:tiny1.5", "me/tiny:1b", "huggingface.co/us/model:Q4_0"):
        assert np.array_equal(logits(name), expected)
    assert len(loads) == 3
    assert stamps() == before
    pull(ollama_store, "registry.ollama.ai/library/tiny1.5/latest", GgufFile(varied(), words))
    assert not np.allclose(logits("ollama:tiny1.5"), expected, atol=0.1)


@pytest.mark.parametrize("store_name", ["home/.ollama/models", "service"])
def test_ollamas_usual_stores(store_name, tmp_path, monkeypatch, file, logits, expected):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(ollama, "_SERVICE_STORE", tmp_path / "service")
    pull(tmp_path / store_name, "registry.ollama.ai/library/tiny/1b", file)
    assert np.array_equal(logits("tiny:1b"), expected)


def test_what_ollamas_store_cannot_give(ollama_store, file):
    def refused(cause, name="tiny:1b"):
        with pytest.raises(FovealError, match=cause):
            open_model(name, "rot8")

    place = "registry.ollama.ai/library/tiny/1b"
    refused("has no such model")
    refused("not the name of an Ollama model", "ollama:../../tiny")
    pull(ollama_store, place, file, "model", "adapter")
    refused("has an adapter")
    pull(ollama_store, place, file, "tensor")
    refused("as one GGUF file")
    manifest = pull(ollama_store, place, file)
    next(ollama_store.glob("blobs/*")).unlink()
    refused("there is no file")
    for damaged in (manifest.read_text().replace("sha256:", "../"), "[]", "{"):
        manifest.write_text(damaged)
        refused("is damaged")
