"""A rerun gives what a first run would, and keeps every answer that it replaces."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

import foveal
from foveal.engine.store.folder import Folder, Segment
from foveal.tools.batch import inputs, worker

from helpers.batches import batch, copy_inputs, read_lines, write_lines

JOBS = [
    {"document": "lease.txt", "question": "5", "max_new_tokens": 6},
    {"document": "notes", "question": "6", "max_new_tokens": 6},
    {"question": "7", "max_new_tokens": 6},
]


@pytest.fixture(autouse=True)
def project(run):
    copy_inputs()
    write_lines("jobs.jsonl", JOBS)


def assert_equals_a_first_run(run, *options):
    batch(run, *options, output="first.jsonl")
    assert read_lines() == read_lines("first.jsonl")


def rewrite_unseen(name, text):
    """Keeps the size and the time of modification."""
    before = Path(name).stat()
    assert Path(name).write_text(text) == before.st_size
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_in(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def negate_weights():
    tensors = load_file("model/model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, "model/model.safetensors")


CHANGES = {
    "file": (lambda: rewrite_unseen("lease.txt", "10 11 12 60\n"), [1]),
    "file deleted": (lambda: Path("lease.txt").unlink(), [1]),
    "in a folder": (lambda: rewrite_unseen("notes/a.txt", "22 23\n"), [2]),
    "gained": (lambda: Path("notes/c.txt").write_text("40"), [2]),
    "lost": (lambda: Path("notes/b.txt").unlink(), [2]),
    "renamed": (lambda: Path("notes/a.txt").rename("notes/z.txt"), [2]),
    "weights": (negate_weights, [1, 2, 3]),
    "tokenizer": (lambda: replace_in("model/tokenizer.json", '"7":', '"seven":'), [1, 2, 3]),
    "template": (lambda: Path("model/chat_template.jinja").write_text("4 5"), [1, 2, 3]),
    "end token": (lambda: replace_in("model/generation_config.json", "1", "16"), [1, 2, 3]),
    "touched": (lambda: [path.touch() for path in Path().rglob("*")], []),
    "hidden": (lambda: Path("notes/.swap").write_text("40"), []),
    "beside the model": (lambda: Path("model/README.md").write_text("Mine"), []),
}


@pytest.mark.parametrize(("change", "lines"), CHANGES.values(), ids=CHANGES)
def test_exactly_the_answers_that_a_change_reaches_are_redone(run, change, lines):
    batch(run)
    before = read_lines()
    change()
    result = batch(run)
    assert (result.stale, result.resumed) == (len(lines), 3 - len(lines))
    assert_equals_a_first_run(run)
    if lines:
        assert read_lines("out.jsonl.stale") == [before[line - 1] for line in lines]
        assert any("out.jsonl.stale" in line for line in result.err)
    else:
        assert not Path("out.jsonl.stale").exists()


def test_an_answer_returns_with_its_document_unless_the_output_was_deleted(run):
    batch(run)
    before = read_lines()
    Path("out.jsonl").chmod(0o600)
    Path("lease.txt").rename("away")
    assert batch(run).errors == 1
    assert Path("out.jsonl.stale").stat().st_mode & 0o777 == 0o600
    Path("away").rename("lease.txt")
    assert (batch(run).resumed, read_lines()) == (3, before)
    Path("out.jsonl").unlink()
    assert batch(run).resumed == 0


def test_nothing_moves_if_the_model_is_gone_or_the_stale_file_is_someone_elses(run):
    batch(run)
    before = read_lines()
    Path("model/config.json").rename("away")
    assert "holds no config.json" in batch(run).err[-1]
    Path("away").rename("model/config.json")
    Path("lease.txt").write_text("50")
    Path("out.jsonl.stale").write_text("Mine\n")
    assert "is not a result" in batch(run).err[-1]
    assert (read_lines(), Path("out.jsonl.stale").read_text()) == (before, "Mine\n")


def test_a_model_from_the_hub_is_known_by_its_downloaded_revision(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)  # It would ask the Hub.

    def digest(commit):
        files = {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}
        for name, text in files.items():
            path = tmp_path / "models--owner--name" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return inputs.Inputs("owner/name", Path("jobs"), Path("out")).model_digest()

    assert digest("a") == digest("a") != digest("b")


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_file_that_changes_during_the_run_is_answered_as_it_ends_up(run, monkeypatch, moment):
    monkeypatch.setattr(worker.Lookout, "__call__", lambda self: None)  # It reads files too.
    read, texts = worker.Corpus, ["50 51"]

    def read_and_change(paths, *options, **named):
        if texts and moment == "before":  # Of its own reading, and after its digest was taken.
            Path("lease.txt").write_text(texts.pop())
        if texts and not paths:  # Its job is done.
            Path("lease.txt").write_text(texts.pop())
        return read(paths, *options, **named)

    monkeypatch.setattr(worker, "Corpus", read_and_change)
    result = batch(run)
    assert (result.code, result.stale) == (0, moment == "after")
    assert_equals_a_first_run(run)


def test_a_file_that_never_settles_fails_alone(run, monkeypatch):
    read = worker.Corpus

    def read_and_change(*arguments, **named):
        replace_in("lease.txt", "45", "45 9")
        return read(*arguments, **named)

    monkeypatch.setattr(worker, "Corpus", read_and_change)
    assert (batch(run).code, ["answer" in row for row in read_lines()]) == (3, [False, True, True])
    assert "keep changing" in read_lines()[0]["error"]


def test_a_worker_with_another_copy_of_the_model_answers_nothing(run, monkeypatch):
    shutil.copytree("model", "copy")
    negate_weights()
    start = worker.Worker.__init__

    def start_elsewhere(self, settings, _, *rest):
        start(self, settings, inputs.Inputs("copy", Path("jobs"), Path("out")), *rest)

    monkeypatch.setattr(worker.Worker, "__init__", start_elsewhere)
    assert batch(run).errors == 3
    assert "differ between Ray's nodes" in read_lines()[0]["error"]


def test_results_and_jobs_in_a_folder_are_never_input(run):
    alone = foveal.Session("model", "notes", system="8").ask("5", max_new_tokens=3)
    jobs = [{"document": ".", "question": "5", "system": system} for system in "78"]
    write_lines("notes/jobs.jsonl", [*jobs, {"document": "out.jsonl", "question": "5"}])
    for output in ("notes/out.jsonl", "notes/out.jsonl", "notes/another.txt"):
        result = batch(run, "--max-new-tokens", 3, jobs="notes/jobs.jsonl", output=output)
        _, second, third = read_lines(output)
        assert (second["answer"], second["prompt_tokens"]) == (alone.text, alone.prompt_tokens)
        assert result.stale == 0
        assert ("own output" in third.get("error", "")) == (output == "notes/out.jsonl")


def test_the_runs_own_log_is_not_input_and_names_each_skipped_file_once(run, monkeypatch):
    write_lines("jobs.jsonl", [{**JOBS[1], "system": system} for system in "78"])
    batch(run, output="first.jsonl")
    with Path("notes/run.log").open("w") as log, monkeypatch.context() as patch:
        before = os.dup(2)
        os.dup2(log.fileno(), 2)
        patch.setattr(sys, "stderr", log)
        try:
            assert batch(run).code == 0
        finally:
            os.dup2(before, 2)
            os.close(before)
    assert read_lines() == read_lines("first.jsonl")
    assert Path("notes/run.log").read_text().count("skipped") == 1


def test_results_are_copied_only_if_they_must_be_and_the_store_makes_room(run, monkeypatch):
    batch(run)
    os.link("out.jsonl", "same")
    store = Folder()
    store.create()
    store.file(Segment("a", 0, 1, 0, "b", "c")).write_bytes(bytes(100))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000, free=100))
    command = "batch", "jobs.jsonl", "-o", "out.jsonl", "--model", "model"
    assert run(*command).code == 0
    assert (Path("same").samefile("out.jsonl"), len(store.segments())) == (True, 1)
    write_lines("jobs.jsonl", JOBS[::-1])
    assert run(*command).code == 0
    assert (Path("same").samefile("out.jsonl"), len(store.segments())) == (False, 0)


def test_a_cut_answer_is_counted_and_is_redone_under_another_limit(run):
    weights = "--weights", "int8"  # Every kernel rounds it alike, so the answers are known.
    write_lines("jobs.jsonl", [{"question": "33 7"}, {"question": "5 7"}])  # Of 5 and 12 tokens.
    result = batch(run, *weights, "--max-new-tokens", 8)
    assert [row["finish_reason"] for row in read_lines()] == ["stop", "length"]
    assert "1 of 2 jobs answered in full and 1 cut short" in result.err[0]
    assert (result.cut, batch(run, *weights, "--max-new-tokens", 8).cut) == (1, 1)
    result = batch(run, *weights)
    assert (result.cut, result.resumed, result.stale) == (0, 1, 1)
    assert_equals_a_first_run(run, *weights)
    assert batch(run, *weights, "--max-new-tokens", 4).stale == 2
    assert [row["new_tokens"] for row in read_lines()] == [4, 4]


def test_two_answers_to_one_job_are_both_kept(run):
    batch(run)
    rows = read_lines()
    edited = {**rows[0], "answer": "Mine"}
    Path("out.jsonl").write_text(Path("out.jsonl").read_text() + json.dumps(edited) + "\n")
    batch(run)
    assert (read_lines(), read_lines("out.jsonl.stale")) == (rows, [edited])


def test_a_remembered_digest_does_not_outlive_a_change(monkeypatch):
    monkeypatch.setattr(inputs, "_CLOCK_TICK_NS", 0)
    files = inputs.Inputs("model", Path("jobs"), Path("out"))
    before = files.documents_digest(["lease.txt"])
    time.sleep(0.02)  # Past a tick of this file system's clock.
    rewrite_unseen("lease.txt", "10 11 12 60\n")
    assert files.documents_digest(["lease.txt"]) != before


def test_a_folder_changes_when_it_gains_a_file_too_large_to_read(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_CONTAINER", 10)
    files = inputs.Inputs("model", Path("jobs"), Path("out"))
    before = files.documents_digest(["notes"])
    Path("notes/large.txt").write_text("40 " * 10)
    assert files.documents_digest(["notes"]) != before


def test_a_pipe_is_not_emptied_and_never_counts_as_unchanged():
    os.mkfifo("pipe")
    runs = [inputs.Inputs("model", Path("jobs"), Path("out")) for _ in range(2)]
    first, second = (files.documents_digest(["pipe"]) for files in runs)
    assert runs[0].documents_digest(["pipe"]) == first != second
