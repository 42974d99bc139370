import fcntl
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import foveal
from foveal.engine.sequence import SequenceState
from foveal.models.native import NativeModel
from foveal.tools.batch import flight, worker

from helpers.batches import read_lines
from helpers.loopback import loopback_only
from helpers.text import prose

pytestmark = pytest.mark.pretrained

FOVEAL = Path(sys.executable).parent / "foveal"


def write_jobs(documents, questions):
    """The documents' questions alternate, and every other one is sampled."""
    Path("in").mkdir(exist_ok=True)
    for number in range(documents):
        Path(f"in/{number}.txt").write_text(f"{number} {prose(2600)}")
    jobs = [
        {"id": f"{d}.{q}", "document": f"{d}.txt", "question": f"Why {q}?", "temperature": q % 2}
        for q in range(questions)
        for d in range(documents)
    ]
    Path("in/jobs.jsonl").write_text("".join(json.dumps(job) + "\n" for job in jobs))
    return jobs


def count(name):
    return Path(name).read_bytes().count(b"\n") if Path(name).exists() else 0


@pytest.fixture
def command(folder):
    return ["batch", "in/jobs.jsonl", "--model", str(folder), "--max-new-tokens", "6", "-o"]


def test_each_document_is_read_once_and_answered_as_ask_would(run, command, folder, monkeypatch):
    jobs, seen, commit = write_jobs(2, 3), [], SequenceState.commit
    monkeypatch.setattr(
        SequenceState, "commit", lambda self, span: seen.extend(span.tokens) or commit(self, span)
    )
    result = run(*command, "out.jsonl", "--no-cache", "--json")
    assert json.loads(result.out) == {
        "answered": 6,
        "cut": 6,
        "resumed": 0,
        "stale": 0,
        "errors": 0,
        "from_passages": 0,
    }
    rows, computed = read_lines(), len(seen)
    assert [(row["line"], row["id"]) for row in rows] == [
        (i + 1, j["id"]) for i, j in enumerate(jobs)
    ]
    assert computed < 2 * rows[0]["prompt_tokens"] + 6 * 15
    expected = foveal.Session(folder, "in/1.txt").ask("Why 2?", max_new_tokens=6)
    assert (rows[5]["answer"], rows[5]["prompt_tokens"]) == (expected.text, expected.prompt_tokens)


@pytest.mark.parametrize(("tokens", "most"), [(16384, 8), (1000, 3)])
def test_jobs_decode_together_within_a_bound_and_answer_as_alone(
    run, command, monkeypatch, tokens, most
):
    write_jobs(3, 3)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "_JOBS_AT_ONCE", 1)
        run(*command, "alone.jsonl")
    widths, forward = [], NativeModel.forward
    monkeypatch.setattr(
        NativeModel,
        "forward",
        lambda self, spans: widths.append(len(spans)) or forward(self, spans),
    )
    monkeypatch.setattr(flight, "_TOKENS", tokens)
    monkeypatch.setattr(flight, "_TOKENS_BEYOND_LONGEST", 100)
    run(*command, "out.jsonl")
    assert (read_lines(), max(widths)) == (read_lines("alone.jsonl"), most)


def test_a_bad_line_is_that_lines_error(run, command):
    good = b'{"text": "Some text.", "question": "Why?", "document": null, "seed": 5.0}'
    lines = {
        b"{": "not JSON",
        b'"\xff"': "not JSON",
        b"[" * 5000: "not JSON",
        b"[]": "not a JSON object",
        b'{"id": 1}': "no question",
        b'{"question": "a", "file": "a"}': "'file' is not a field",
        b'{"questoin": "a"}': "'questoin' is not a field",
        b'{"question": "a", "\\ud800": 1}': "name must be valid UTF-8",
        b'{"question": 5}': "question must be a string",
        b'{"question": "a", "seed": true}': "seed must be a whole number",
        b'{"question": "a", "text": "a", "document": "a"}': "only one of",
        b'{"question": "\\ud800", "id": "\\ud800"}': "valid UTF-8",
        b'{"question": "a", "documents": [5]}': "must be a path",
        b'{"question": "a", "document": "\\ud83d"}': "must be a path",
        b'{"question": "a", "document": null}': "null or empty",
        b'{"question": "a", "temperature": NaN}': "temperature",
        b'{"question": "a", "temperature": 1%s}' % (b"0" * 400): "temperature",
        b'{"question": "a", "max_new_tokens": 0}': "max_new_tokens",
        b'{"question": "a", "text": "%s", "read": "whole"}' % (b"1" * 2000): "window is 1200",
        b'{"question": "a", "read": "all"}': "read must be auto, whole",
        b'{"question": "a", "pages": 3}': "pages must be a string",
        b'{"question": "a", "document": "later.txt"}': "later.txt: no such file",
    }
    Path("in").mkdir()
    Path("in/jobs.jsonl").write_bytes(b"\r\n".join([b"\xef\xbb\xbf" + good, *lines, b"", good]))
    result = run(*command, "out.jsonl")
    first, *errors, last = read_lines()
    assert (result.code, last["line"], first["answer"]) == (3, len(lines) + 3, last["answer"])
    for row, cause in zip(errors, lines.values(), strict=True):
        assert cause in row["error"]
    Path("in/later.txt").write_text("Here now.")
    summary = json.loads(run(*command, "out.jsonl", "--json").out)
    assert (summary["answered"], summary["resumed"], summary["errors"]) == (3, 2, len(lines) - 1)
    assert len(read_lines()) == len(lines) + 2


def test_it_resumes_from_any_cut_and_after_jobs_move(run, command):
    write_jobs(2, 2)
    run(*command, "whole.jsonl")
    whole = Path("whole.jsonl").read_bytes()
    for size in (3, 60, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) - 2, len(whole)):
        Path("out.jsonl").write_bytes(whole[:size])
        assert run(*command, "out.jsonl").code == 0
        assert Path("out.jsonl").read_bytes() == whole
    jobs = Path("in/jobs.jsonl")
    jobs.write_text('{"question": "New?"}\n' + jobs.read_text())
    assert json.loads(run(*command, "out.jsonl", "--json").out)["resumed"] == 4
    assert [row["line"] for row in read_lines()] == [1, 2, 3, 4, 5]


def test_an_output_that_is_not_this_runs_is_left_alone(run, command):
    write_jobs(1, 1)
    run(*command, "out.jsonl")
    Path("notes").write_text("Mine")
    Path("image").write_bytes(bytes(100) + b"\xff")
    for arguments, cause in [
        (["image"], "not a result"),
        (["out.jsonl", "--threshold", 0], "other settings"),
        (["in/jobs.jsonl"], "not a result"),
        (["notes"], "not a result"),
    ]:
        before = Path(arguments[0]).read_bytes()
        assert cause in run(*command, *arguments).err[0]
        assert Path(arguments[0]).read_bytes() == before
    elsewhere = shutil.copytree("in", "elsewhere")  # The same lines, about other documents.
    assert (
        "changed or gone"
        in run("batch", f"{elsewhere}/jobs.jsonl", *command[2:], "out.jsonl").err[0]
    )
    assert "not a regular file" in run(*command, "in").err[0]
    with Path("out.jsonl").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another run" in run(*command, "out.jsonl").err[0]


def wait_for_results(process, name, least):
    deadline = time.monotonic() + 400
    while count(name) < least:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_killed_run_loses_and_doubles_nothing(run, command, folder):
    write_jobs(4, 10)
    foveal.SharedModel(folder).load()  # Prepares it, so that the command starts warm.
    with subprocess.Popen([FOVEAL, *command, "out.jsonl"]) as process:
        wait_for_results(process, "out.jsonl", 3)
        process.kill()
    assert 3 <= json.loads(run(*command, "out.jsonl", "--json").out)["resumed"] < 40
    run(*command, "whole.jsonl", "--no-cache")
    assert read_lines() == read_lines("whole.jsonl")


@pytest.mark.slow
def test_ray_with_a_worker_killed_equals_one_process(run, command, monkeypatch):
    write_jobs(10, 20)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    on_ray = ["--ray", "auto", "--workers", "2", "--threads", "1", "--json"]
    line = loopback_only(FOVEAL, *command, "out.jsonl", *on_ray)
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        family = psutil.Process(process.pid)
        try:
            wait_for_results(process, "out.jsonl", 40)
            titles = {child: " ".join(child.cmdline()) for child in family.children(recursive=True)}
            workers = [child for child, title in titles.items() if "FovealWorker" in title]
            assert len(workers) == 2
            (asker,) = [child for child, title in titles.items() if "dashboard.py" in title]
            assert asker.environ()["http://169.254.169.254_proxy"] == "http://"
            workers[0].kill()
            assert count("out.jsonl") < 180
            out, _ = process.communicate(timeout=400)
        finally:
            process.terminate()
    none = dict.fromkeys(["resumed", "stale", "errors", "from_passages"], 0)
    assert json.loads(out) == {"answered": 200, "cut": 200, **none}
    run(*command, "whole.jsonl", "--no-cache")
    assert read_lines() == read_lines("whole.jsonl")


def test_a_memory_budget_reaches_the_worker(run, command):
    write_jobs(1, 1)
    run(*command, "out.jsonl", "--memory", "10KB")
    assert "needs at least 1MB" in read_lines()[0]["error"]
