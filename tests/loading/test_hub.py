"""A model in the Hub's cache opens with no request, whatever the network does."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys

import pytest
from huggingface_hub import constants

from foveal.errors import FovealError
from foveal.loading.opened import open_model
from foveal.loading.source import Source

from helpers.hub import cache_as


def test_a_cached_model_needs_no_network(save_tiny, small_folder, tmp_path):
    cache_as(tmp_path, "us/llama", small_folder)
    cache_as(tmp_path, "us/phi", save_tiny("phi3"))
    code = """
import foveal
print(foveal.load("us/llama").name_or_path)
for name in ("us/llama", "us/llama", "us/phi"):
    print(foveal.Session(name).ask("Why?", max_new_tokens=2).new_tokens)
"""
    with socket.create_server(("127.0.0.1", 0)) as stalled:  # It never answers.
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{stalled.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", code]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
            lines = []
            while stalled not in select.select([stalled, child.stdout], [], [])[0]:
                if not (output := os.read(child.stdout.fileno(), 1000)):
                    break
                lines.append(output)
            child.kill()
        assert not select.select([stalled], [], [], 0)[0], "it asked the Hub"
    assert b"".join(lines).split() == [b"us/llama", b"2", b"2", b"2"]


@pytest.mark.parametrize(
    "missing",
    [
        *(None, "config.json", "tokenizer.json", "tokenizer_config.json", "b.safetensors", "blob"),
        *("generation_config.json", "chat_template.jinja"),
    ],
)
def test_an_unfinished_download_goes_on(small_folder, tmp_path, monkeypatch, missing):
    files = shutil.copytree(small_folder, tmp_path / "files")
    (files / "model.safetensors").rename(files / "a.safetensors")
    (files / "b.safetensors").write_text("b")
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    (files / "model.safetensors.index.json").write_text(json.dumps(index))
    snapshot = cache_as(tmp_path, "us/llama", files)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    if missing:
        (
            (snapshot / "a.safetensors").resolve() if missing == "blob" else snapshot / missing
        ).unlink()
    assert Source.of("us/llama").downloaded_folder() == (None if missing else snapshot)


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
@pytest.mark.parametrize("record", ["not found", "not listed", "listed", "template in settings"])
def test_a_file_that_the_repository_lacks_is_not_waited_for(
    source, tmp_path, monkeypatch, name, record
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (source / name).unlink()
    if record == "template in settings":
        (source / "tokenizer_config.json").write_text('{"chat_template": "a"}')
    snapshot = cache_as(tmp_path, "us/llama", source)
    if record == "not found":
        marker = snapshot.parents[1] / ".no_exist" / snapshot.name / name
        marker.parent.mkdir(parents=True)
        marker.touch()
    elif record.endswith("listed"):
        names = [file.name for file in source.iterdir()] + [name] * (record == "listed")
        listing = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
        listing.parent.mkdir()
        listing.write_text(json.dumps({"format_version": 1, "files": {x: {} for x in names}}))
    is_whole = record.startswith("not") or ("template" in record and "template" in name)
    assert Source.of("us/llama").downloaded_folder() == (snapshot if is_whole else None)


def test_modules_never_meet_the_tokenizer_of_another_revision(source, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (source / "generation_config.json").unlink()  # So the snapshots count as unfinished.
    cache_as(tmp_path, "us/llama", source)
    open_model("us/llama", "rot8").load(0)
    opened = open_model("us/llama", "rot8")
    cache_as(tmp_path, "us/llama", source, commit="b" * 40)
    with pytest.raises(FovealError, match="changed while it was opening"):
        opened.load(0, modules=True)


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_model_is_prepared_by_the_run_that_downloads_it(
    small_folder, tmp_path, monkeypatch, logits, loads, is_updated
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    weights = cache_as(tmp_path, "us/llama", small_folder) / "model.safetensors"
    weights.rename(tmp_path / "elsewhere")
    opened = open_model("us/llama", "rot8")
    (tmp_path / "elsewhere").rename(weights)  # As if `load` had downloaded it.
    if is_updated:
        cache_as(tmp_path, "us/llama", small_folder, commit="b" * 40)
        with pytest.raises(FovealError, match="changed while it was opening"):
            opened.load(0)
    else:
        assert (logits(opened.load(0)[0]) == logits("us/llama")).all()
        assert len(loads) == 1
