"""The benchmarks of whole commands and of the server."""

import hashlib
import json
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from subprocess import Popen

import pytest
from scipy.stats import binomtest

from helpers.models import SMOL
from helpers.scripts import numbers, row, rows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="several read /proc, or fork"),
]


def test_killed_saves(run, small_folder):
    with pytest.raises(SystemExit, match="False"):
        run(f"killed_saves --model {small_folder} --kills 1")


def test_rendering(run_commands):
    tokens, drawn, raw = numbers(run_commands("rendering --rounds 1").splitlines()[2])
    assert tokens > 10_000
    assert drawn > raw > 0


def test_second_question(run, small_folder):
    out = run(f"second_question --model {small_folder} --tokens 600 --threads 1")
    shares = [int(a) / int(b) for a, b in re.findall(r"(\d+) of (\d+) tokens cached", out)]
    assert shares[:2] == [0, 0]
    assert shares[2:] == pytest.approx([1, 1, 1], abs=0.1)


@pytest.fixture
def run_commands(run, monkeypatch):
    """For the scripts that talk to real `foveal` processes."""
    monkeypatch.setattr(subprocess, "Popen", Popen)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # So that it is put back afterwards.
    return run


def test_warm_ask(run_commands, small_folder, tmp_path):
    """A script stands in for llama.cpp, and takes 300 MB."""
    peer = tmp_path / "llama-batched-bench"
    report = "print(json.dumps({'n_kv_max': sys.argv[sys.argv.index('-c') + 1]}))"
    peer.write_text(f"#!{sys.executable}\nimport json, sys\nheld = b'x' * 300_000_000\n{report}")
    peer.chmod(0o700)
    flags = f"--model {small_folder} --tokens 600 --rounds 1 --threads 1"
    out = run_commands(f"warm_ask memory {flags} --llama-cpp {tmp_path}")
    size, stored, prompt = row(out, "this:")
    assert 600 < stored < prompt
    assert row(out, "llama.cpp:") == [pytest.approx(315, abs=15), prompt + 32]
    assert row(out, "over llama.cpp's:")[0] == pytest.approx(size / 315, rel=0.1)
    assert row(run_commands(f"warm_ask time {flags}"), "this:")[2] > 600


def test_decoding(run_commands, small_folder):
    flags = f"--model {small_folder} --tokens 100 --new-tokens 5 --rounds 2 --threads 1"
    out = run_commands(f"decoding python {flags}")
    assert "4 steps of" in out
    assert 0 < row(out, "share")[0] < 1
    other = Path(sys.executable).parent / "foveal"
    out = run_commands(f"decoding idle {flags} --other {other}")
    cached, prompt, *rest = numbers(out.splitlines()[1])
    assert cached < prompt - 100
    assert rest == [5, 2, 2]  # New tokens, and the rounds with the same answer.
    if len(os.sched_getaffinity(0)) == 2:
        cached, prompt, *rest = numbers(run_commands(f"decoding busy {flags}").splitlines()[1])
        assert (cached, rest) == (prompt - 1, [5, 2, 2])


def test_choosing(run_commands, small_folder):
    text = Path(json.__file__).read_text().partition("import json")[0]
    digest = hashlib.sha256(text.encode()).hexdigest()
    quiz = f"""
        [[documents]]
        name = "json"
        set = "scored"
        path = "json/__init__.py"
        stop = "import json"
        needs = "another Python"
        sha256 = "{digest}"
        questions = [{{ask = "A?", answer = "."}}, {{ask = "B?", answer = "Paris"}}, {{ask = "C?"}}]
    """
    Path("q.toml").write_text(quiz)
    flags = f"--models {small_folder} --weights int8 --questions q.toml --results a.jsonl"
    flags += " --new-tokens 4 --tokens 100 --threads 1"
    assert row(run_commands(f"choosing answer {flags}"), "int8") == [1, 1, 0, 1, 33, 6, 79]
    first, *later = stored = list(map(json.loads, Path("a.jsonl").read_text().split("\n")[1:]))
    assert all(answer["cached_tokens"] > first["prompt_tokens"] / 2 for answer in later)

    # A changed answer is graded anew, and only the one that a kill cut is asked again.
    stored[1]["text"] = "In Paris."
    Path("a.jsonl").write_text("\n".join(map(json.dumps, stored))[:-9])
    assert "int8" not in run_commands(f"choosing table {flags}")
    assert row(run_commands(f"choosing answer {flags}"), "int8")[:4] == [2, 0, 0, 1]
    *_, prefill, decode, gigabytes = row(run_commands(f"choosing speed {flags}"), "int8")
    assert min(prefill, decode) > 0 < gigabytes < 0.4

    Path("q.toml").write_text(quiz.replace("import json", "import codecs"))
    with pytest.raises(SystemExit, match=r"need another Python.*SHA-256"):
        run_commands(f"choosing table {flags}")


def test_grading(run):
    grading = import_module("grading")
    held, absent = grading.Question("Which?", r"\b2\.28\b"), grading.Question("Which?")
    for text, grades in {
        "It needs **2.28** or later.": "right invented",
        "It needs 2.281.": "wrong invented",
        "It does not need 2.17, but 2.19.": "wrong invented",
        "It is `--key`. The document does not say more.": "wrong invented",
        "The document does not explicitly state which.": "declined declined",
        "The notes on CMake 4.3 don\u2019t *mention* it. Try 2.17.": "declined declined",
        "It is:\n\n- 2.17\n\nThat is not specified.": "wrong invented",
        "The question asks for one. No particular version is given.": "declined declined",
        "There is no information about that.": "declined declined",
        "That is not stated, but it mentions 2.28.": "right declined",
    }.items():
        assert f"{grading.grade(held, text)} {grading.grade(absent, text)}" == grades, text
    for count in (0, 7, 45):
        expected = binomtest(count, 45).proportion_ci(method="wilson")
        assert grading.wilson(count, 45) == pytest.approx(tuple(expected), abs=1e-4)


def test_server_load(run, small_folder):
    flags = "--context 16 --rounds 2 --callers 3 --waves 1 --cache-memory 1MB"
    out = run(f"server_load --model {small_folder} {flags} --long-context 600")
    assert row(out, "tokens a second")[2] == 8
    assert row(out, "longest pause")[0] >= 600
    assert "3 of 3 concurrent conversations equal their solo runs" in out
    assert row(out, "requests")[-1] > 0  # Evictions.


def test_server_race(run, small_folder):
    out = run(f"server_race --model {small_folder} --tokens 600 --requests 3 --threads 1")
    assert 600 < row(out, "first wave")[-1] < 900
    assert 0 < row(out, "second wave")[-1] < 300


def test_server_agents(run, small_folder):
    flags = "--turns 3 --context 600 --requests 40 --megabytes 0.05"
    out = run(f"server_agents --model {small_folder} {flags}")
    assert len(rows(out, "read twice")) == 3
    assert "0 wrong, 0 stuck" in out
    assert len(rows(out, "others waited")) == 8


@pytest.mark.pretrained
def test_inspection(run, small_folder):
    out = run(f"inspection --model {SMOL} --tokens 200 --only passages")
    assert len(rows(out, "rank 1 with")) >= 6
    out = run(f"inspection --model {small_folder} --tokens 100 --rounds 1 --only time")
    assert len(rows(out, "inspect")) == 2
    out = run(f"inspection --model {small_folder} --tokens 100 --only memory")
    assert 0.1 < row(out, "peak memory")[0] < 20


@pytest.mark.pretrained
def test_long_context(run):
    out = run(f"long_context --model {SMOL} --tokens 450 --rounds 1 --threads 1")
    assert min(row(out, "threshold 0.01")[0], row(out, "threshold 0:")[0]) >= 3  # Facts found.


def test_schemas(run, small_folder):
    out = run(f"schemas --model {small_folder} --new-tokens 20 --rounds 1")
    *_, tokens, passes = row(out, "records")
    assert 0 < passes < tokens
    assert row(out, "text beside tools")[-2:] == [20, 20]


def test_waits(run_commands, small_folder):
    out = run_commands(f"waits help pull stored --model {small_folder} --scale 0.1")
    first, silence, _, whole = row(out, "pull:")
    assert 0 < first <= silence < whole
    waits = import_module("waits")
    # It truly ends at 10 s. Only the second line is both past a tenth and long before that.
    lines = {0: "1/100 tokens, 0:01:00", 2: "20/100 tokens, 0:00:06", 9: "90/100 tokens, 0:00:09"}
    frames = [waits.frame_of(at, f"Reading [#---] {x} left") for at, x in lines.items()]
    assert list(waits.steps_of([*frames, waits.frame_of(11, "Yes.")])) == [
        ("Reading", 10, -0.25, -0.2)
    ]


@pytest.mark.pretrained
def test_passages(run_commands, tmp_path):
    flags = f"--tokens 4000 --folder {tmp_path}"
    out = run_commands(f"passages index {flags} --rounds 1")
    assert 0 < row(out, "index:")[0] < 1
    out = run_commands(f"passages recall {flags} --part named")
    (answerable,) = re.findall(r"(\d+) of 102 questions", out)
    assert row(out, "both")[-2:] == [int(answerable), 100]  # The last budget holds everything.


def test_changed_set(run, monkeypatch, small_folder):
    monkeypatch.setattr("common.SMOL", str(small_folder))
    out = run("changed_set --characters 1000").replace(",", "")
    for label, share in [("Nothing", 0), ("Add a last file", 0.2), ("Reverse", 1)]:
        again, total, _, _ = row(out, label)
        assert again / total == pytest.approx(share, abs=0.1)


def test_batch_forecast(run, monkeypatch, small_folder):
    monkeypatch.setattr("foveal.tools.batch.sizing._REPORT_SECONDS", 0)
    out = run(f"batch_forecast --model {small_folder} --scale 0.05 --threads 1")
    assert out.startswith("34 jobs")
    gone, left, forecasts = zip(*(numbers(x)[:3] for x in out.splitlines()[2:]), strict=True)
    assert (len(gone), list(gone)) == (9, sorted(gone))
    assert min(left + forecasts) >= 0
