"""`pull`, `list`, `rm` and `default`, on a Hub, a Hub's cache and an Ollama store of their own."""

import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import foveal
from foveal import progress
from foveal.cli import app, options
from foveal.loading import names
from foveal.loading.names import RECOMMENDED, Recommended, full_name
from foveal.server.card import ModelCard

from helpers.gguf_files import GgufFile, varied
from helpers.hub import cache_as, serving
from helpers.words import small_bpe


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, small_folder):
    """The folder of us/model, whose short name is tiny."""
    monkeypatch.setattr(names, "RECOMMENDED", (*RECOMMENDED, Recommended("tiny", "us/model", 1)))
    with serving(tmp_path, monkeypatch, is_versioned=True) as (folder, _):
        shutil.copytree(small_folder, folder, dirs_exist_ok=True)
        for unwanted in ("README.md", "pytorch_model.bin"):
            (folder / unwanted).write_text("Not needed.")
        yield folder


@pytest.fixture
def listed(run):
    return lambda *flags: json.loads(run("list", "--json", *flags).out)["models"]


def files_in(folder):
    return {x: x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def size_of(folder):
    return sum(map(len, files_in(folder).values()))


def test_pull_list_and_remove(run, listed, small_folder, store):
    reports = []
    with progress.listening(lambda step: reports.append((step.name, step.done, step.total))):
        pulled = json.loads(run("pull", "tiny", "--json").out)
    # The configuration and the tokenizer come before, to check a prompt with.
    late = ("model.safetensors", "generation_config.json")
    weights = sum((small_folder / name).stat().st_size for name in late)
    assert [x for x in reports if x[0] == "Downloading us/model"][-1][1:] == (weights, weights)
    prepared = size_of(store.parent / "models-v3")
    assert pulled == {
        "model": "us/model",
        "short_name": "tiny",
        "owner": "foveal",
        "bytes": size_of(small_folder),
        "prepared": [{"weights": "rot8", "bytes": prepared, "is_outdated": False}],
    }
    assert listed() == [pulled | {"default": False}]
    assert re.search(r"us/model +tiny +\S+ MB +Foveal +rot8", run("ls").out)
    assert len(listed("--all")) == 1 + len(RECOMMENDED)

    foveal.Session("tiny").ask("Why?", max_new_tokens=1)
    everything = pulled["bytes"] + prepared + size_of(store)
    [removed] = json.loads(run("rm", "tiny", "us/model", "--json").out)["models"]
    assert (removed["freed_bytes"], removed["kept_bytes"]) == (everything, 0)
    assert not list(Path("hub").glob("models--*"))
    assert not files_in(store.parent)
    assert listed() == []


def test_pull_updates_a_model(run, listed, hub):
    run("pull", "us/model")
    (hub / "generation_config.json").write_text('{"eos_token_id": [1, 2, 3]}')
    assert run("pull", "us/model").code == 0
    [row] = listed()
    assert (row["owner"], [x["is_outdated"] for x in row["prepared"]]) == ("foveal", [False])
    assert foveal.load("tiny").generation_config.eos_token_id[:3] == [1, 2, 3]


@pytest.mark.parametrize(
    "other", ["downloaded it", "added a file", "began a file", "replaced a file"]
)
def test_another_programs_files_go_only_when_asked(run, listed, small_folder, tmp_path, other):
    if other == "downloaded it":
        for file in small_folder.iterdir():
            hf_hub_download("us/model", file.name)
    run("pull", "tiny")
    if other == "added a file":
        hf_hub_download("us/model", "README.md")
    elif other == "began a file":
        Path("hub/models--us--model/blobs/0.incomplete").write_text("Half.")
    elif other == "replaced a file":
        hf_hub_download("us/model", "model.safetensors", force_download=True)
    before = files_in("hub")
    assert "--shared removes that too" in run("rm", "tiny").out
    assert files_in("hub") == before
    assert [(row["owner"], row["prepared"]) for row in listed()] == [("shared", [])]

    commit = Path("hub/models--us--model/refs/main").read_text()
    forks = [cache_as(tmp_path / "hub", f"{x}/fork", small_folder, commit) for x in "abxyz"]
    assert run("rm", "tiny", "--shared").code == 0
    assert not Path("hub/models--us--model").exists()
    assert all((fork / "model.safetensors").exists() for fork in forks)


def test_one_gguf_goes_and_another_programs_stays(run, listed, hub):
    for kind in ("Q4_0", "Q8_0"):
        GgufFile(varied(), small_bpe(), kind).write(hub / f"m-{kind}.gguf")
    theirs = Path(hf_hub_download("us/model", "m-Q8_0.gguf"))
    run("pull", "us/model:q4_0")
    assert [(row["model"], row["owner"], len(row["prepared"])) for row in listed()] == [
        ("us/model:m-Q4_0.gguf", "foveal", 1),
        ("us/model:m-Q8_0.gguf", "shared", 0),
    ]
    assert run("rm", "us/model:Q4_0").code == 0
    assert list(files_in("hub/models--us--model/blobs").values()) == [theirs.read_bytes()]


def test_ollamas_and_local_files_are_never_removed(run, listed, source):
    blob = Path("ollama/blobs", f"sha256-{'0' * 64}")
    manifest = Path("ollama/manifests/registry.ollama.ai/library/m/1b")
    for path in (blob, manifest):
        path.parent.mkdir(parents=True)
    GgufFile(varied(), small_bpe(), "Q4_0").write(blob)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'0' * 64}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    before = files_in("ollama") | files_in(source)
    for name in ("m:1b", source):
        run("pull", name)
    assert [(row["model"], row["owner"], row["bytes"]) for row in listed()] == [
        ("m:1b", "ollama", blob.stat().st_size),
        (str(source), "local", size_of(source)),
    ]
    mistake = run("rm", "m:1b", "smollm3")
    assert (mistake.code, len(listed()[0]["prepared"])) == (1, 1)
    assert "did you mean smollm3-3b?" in mistake.err[0]
    assert "ollama rm" in run("rm", "m:1b", source, "--shared").out
    assert files_in("ollama") | files_in(source) == before
    assert [(row["model"], row["prepared"]) for row in listed()] == [("m:1b", [])]


def test_prefixes_go_whichever_name_stored_them(run, source, store):
    run("pull", source)
    foveal.Session("./source/").ask("Why?", max_new_tokens=1)
    assert size_of(store)
    assert (run("rm", source).code, size_of(store)) == (0, 0)


@pytest.fixture
def source(small_folder, tmp_path):
    return shutil.copytree(small_folder, tmp_path / "source")


def test_a_download_that_cannot_fit_is_not_begun(run, hub, monkeypatch):
    disk = shutil.disk_usage(hub)._replace(free=(hub / "model.safetensors").stat().st_size - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    result = run("pull", "tiny")
    assert result.code == 1
    assert re.match(r"error: downloading us/model takes .* free; .*HF_HUB_CACHE", result.err[0])
    assert not list(Path("hub").rglob("model.safetensors"))


def test_a_short_name_hides_nothing(run, small_folder, tmp_path):
    assert full_name("Tiny") == "us/model"
    ModelCard("us/model", "rot8", 1, False).check_name("tiny")
    Path("smollm3-3b").mkdir()
    cache_as(tmp_path / "hub", "olmo2-1b", small_folder)
    for name in ("smollm3-3b", "olmo2-1b", "smollm2:135m"):
        assert full_name(name) == name


def test_the_recommended_models_are_those_of_the_docs():
    page = (Path(__file__).parents[2] / "docs/choosing.md").read_text("utf-8")
    rows = re.findall(r"^\| `([\w.-]+)` \| `(\S+/\S+)` \| ([\d.]+) \|", page, re.M)
    ours = [(x.short_name, x.name, f"{x.download_bytes / 1e9:.1f}") for x in RECOMMENDED]
    assert sorted(rows) == sorted(ours)


def test_the_flag_beats_the_variable_which_beats_the_file(run, source, small_folder, monkeypatch):
    def used(*flags):
        return json.loads(run("ask", "-q", "Why?", "--max-new-tokens", 1, "--json", *flags).out)

    assert run("default").out == f"{options.DEFAULT_MODEL}\n"
    assert run("default", "source").out == f"{source}\n"
    assert used()["model"] == str(source)
    monkeypatch.setenv("FOVEAL_MODEL", str(small_folder))
    assert used()["model"] == str(small_folder)
    assert used("-m", "source")["model"] == "source"
    assert "FOVEAL_MODEL comes first" in run("default", "--reset").err[0]
    monkeypatch.delenv("FOVEAL_MODEL")
    assert run("default").out == f"{options.DEFAULT_MODEL}\n"


def test_a_path_that_is_not_utf8_is_printed_without_its_raw_bytes(run):
    Path("a\udc9b").mkdir()
    assert run("default", "a\udc9b").out.endswith("a\N{REPLACEMENT CHARACTER}\n")


@pytest.mark.parametrize("name", ["", "smollm3", "a/b/c", "gone.gguf", "m:1b", "a b/c"])
def test_a_mistaken_default_is_not_saved(run, name):
    assert run("default", name).code == 1
    assert run("default").out == f"{options.DEFAULT_MODEL}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": "foveal-config", "version": 1, "model": "tiny"}', None),
        ('{"format": "foveal-config", "version": 2}', "later release"),
        ('{"format": "foveal-config", "version": 1, "model": 3}', "not a name"),
        ('{"model": "tiny"}', "not Foveal's"),
        ('{"hidden_size": 64}', "another program's"),
        ("[]", "not Foveal's"),
        ("\xff", "not JSON"),
    ],
)
def test_the_configurations_format(run, monkeypatch, tmp_path, text, cause):
    monkeypatch.setenv("FOVEAL_CONFIG_DIR", str(tmp_path))
    Path("config.json").write_text(text, "latin-1")
    result = run("default")
    assert cause in result.err[0] if cause else result.out == "us/model\n"
    is_kept = cause in ("later release", "another program's")
    assert run("default", "--reset").code == is_kept
    assert (Path("config.json").read_text("latin-1") == text) == is_kept


def test_every_command_has_the_short_flags(run):
    commands = [[x.name or x.callback.__name__] for x in app.registered_commands]
    for command in [[], *commands, ["cache"], ["cache", "list"], ["cache", "clear"]]:
        text = run(*command, "-h").out
        assert text.startswith(" ".join(["Usage: foveal", *command]))
        assert not re.search(r"^  --model\b", text, re.M)


def test_a_question_without_its_flag(run):
    Path("a.txt").touch()
    result = run("ask", "a.txt", "why", "not?")
    assert result.code == 2
    assert "foveal ask a.txt -q 'why not?'" in result.err[0]
