"""The flags of flags.txt, the commands' JSON in fields.txt, batch jobs and the variables."""

import io
import json
import os
import re
import subprocess
import sys
import warnings
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from helpers.documented import missing_fields, sections
from helpers.text import prose

FLAGS = sections("flags.txt")
FIELDS = sections("fields.txt")


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path, set_threads):
    """Runs a command line through the installed entry point, in an empty folder. Returns stdout."""
    (program,) = entry_points(group="console_scripts", name="foveal")
    monkeypatch.chdir(tmp_path)

    def cli(line, model=None, status=0):
        monkeypatch.setattr(sys, "argv", [str(model) if w == "MODEL" else w for w in line.split()])
        with warnings.catch_warnings():
            code = program.load()()
        out, err = capfd.readouterr()
        assert code == status, err
        return out

    return cli


def offered(help_text):
    """What a command's help offers, as {name: (the kind of value, the default)}.

    A default that is given in words, such as "the cores" or "detected", counts as none.
    """
    found, places = {}, iter(range(1, 100))
    body = re.split(r"^[A-Z][\w ]+:$", help_text.split("\nCommands:")[0], flags=re.M)[1:]
    for entry in re.split(r"\n  (?=\S)", "".join(body))[1:]:
        head, _, text = re.sub(r"(?<=\w-)\n +", "", entry).replace("\n", "  ").partition("  ")
        text, names = " ".join(text.split()), re.findall(r"(?<!\S)--?[\w-]+", head)
        stated = re.search(r"\[default: (?!detected)([^ ;\]]+)[;\]]", text)
        default = "required" if "required]" in text else stated and stated[1]
        if not names:
            found[f"${next(places)}"] = ("VALUE..." if "..." in head else "VALUE", default)
            continue
        value = head.rpartition(names[-1])[2].strip()
        choices = re.fullmatch(r"<(\w+(?:\|\w+)+)>", value)
        found |= dict.fromkeys(names, (choices[1] if choices else value and "VALUE", default))
    return found


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, cli):
    new, faults = offered(cli(f"{command} --help")), []
    for line in FLAGS[command]:
        name, kind, default = re.fullmatch(r"(\S+)(?: ([^ =]+))?(?: = (\S+))?", line).groups()
        if name not in new:
            faults.append(f"{name} is gone")
            continue
        new_kind, new_default = new.pop(name)
        if not set((kind or "").split("|")) <= set(new_kind.split("|")):
            faults.append(f"{name} takes {new_kind or 'no value'}")
        if default not in ("required", new_default):
            faults.append(f"{name} has the default {new_default}")
    faults += [f"{name} is new and required" for name in new if new[name][1] == "required"]
    assert faults == []


@pytest.mark.parametrize("commands", [name for name in FIELDS if name.startswith("foveal")])
def test_json(commands, cli, small_folder, monkeypatch):
    Path("a.txt").write_text(prose(600))
    Path("jobs.jsonl").write_text('{"question": "Why?", "max_new_tokens": 2}\n')
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Why?\n")))
    *_, out = (cli(command, small_folder) for command in commands.split(";"))
    assert missing_fields(FIELDS[commands], json.loads(out)) == set()


def test_the_fields_of_jobs_and_results(cli, small_folder):
    Path("a.txt").write_text(prose(200))
    short = {"question": "Why?", "max_new_tokens": 3}
    jobs = {
        "bare": short,
        "document": short | {"document": "a.txt"},
        "documents": short | {"documents": ["a.txt"]},
        "text": short | {"text": prose(200)},
        "system": short | {"system": prose(400)},
        "seeded": short | {"temperature": 1, "seed": 1},
        "same seed": short | {"temperature": 1, "seed": 1},
        "bad": short | {"document": "missing.txt"},
    }
    Path("jobs.jsonl").write_text("\n".join(json.dumps({"id": k} | v) for k, v in jobs.items()))
    cli("foveal batch jobs.jsonl -o results.jsonl --model MODEL", small_folder, status=3)
    rows = {r["id"]: r for r in map(json.loads, Path("results.jsonl").read_text().splitlines())}
    assert [(row["line"], name) for name, row in rows.items()] == list(enumerate(jobs, 1))
    assert {"job", "error"} <= rows["bad"].keys()
    assert {"job", "answer", "finish_reason"} <= rows["bare"].keys()
    assert rows["bare"]["new_tokens"] == 3
    for name in ("document", "documents", "text", "system"):
        assert rows[name]["prompt_tokens"] > rows["bare"]["prompt_tokens"] + 30
    assert rows["seeded"]["answer"] == rows["same seed"]["answer"] != rows["bare"]["answer"]


def test_the_stores_variables(cli, monkeypatch, tmp_path):
    assert json.loads(cli("foveal cache list --json"))["limit"] == 10 * 10**9
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("FOVEAL_CACHE_SIZE", "3MB")
    listing = json.loads(cli("foveal cache list --json"))
    assert Path(listing["folder"]).is_relative_to(tmp_path / "elsewhere")
    assert listing["limit"] == 3 * 10**6


def test_the_kernels_variable():
    command = [Path(sys.executable).parent / "foveal", "--version"]
    environment = os.environ | {"FOVEAL_KERNEL": "portable"}
    assert "portable" in subprocess.check_output(command, env=environment, text=True)
