"""Batch jobs on documents that are too long, or of which only some files or pages count."""

import json
from pathlib import Path

import pytest

from helpers.batches import read_lines, write_lines
from helpers.sessions import WINDOW, library


@pytest.fixture(scope="module")
def model(save_tiny):
    return save_tiny(max_position_embeddings=WINDOW)


@pytest.fixture
def batch(run, model):
    Path("notes").mkdir()
    for document in library(1500):
        Path("notes", document.name).write_text(document.text)
    usual = ["--model", model, "--weights", "float32", "--max-new-tokens", 2, "--json"]
    return lambda *options: run("batch", "jobs.jsonl", "-o", "out.jsonl", *usual, *options)


def test_each_result_says_how_much_was_read(batch):
    job = {"document": "notes", "question": "The zebra vault?"}
    others = [{}, {"read": "parts"}, {"exclude": ["ship.*", "lamp.*"]}, {"read": "whole"}]
    write_lines("jobs.jsonl", [job | other for other in others])
    result = batch()
    *answers, refused = read_lines()
    found = [(row["read"]["mode"], row["read"]["total_files"]) for row in answers]
    assert found == [("passages", 3), ("parts", 3), ("whole", 1)]
    assert f"window is {WINDOW}" in refused["error"]
    assert json.loads(result.out)["from_passages"] == 1
    assert any("saw only some passages, first line 1" in line for line in result.err)

    assert json.loads(batch().out)["resumed"] == 3
    Path("notes/ship.txt").write_text("Sunk.")
    counts = json.loads(batch().out)
    assert (counts["resumed"], counts["stale"]) == (1, 2)


def test_the_commands_options_are_each_jobs_default(batch):
    job = {"document": "notes", "question": "Why?"}
    write_lines("jobs.jsonl", [job, job | {"exclude": []}, job | {"exclude": [], "read": "auto"}])
    batch("--whole", "--exclude", "[sl]*.txt")
    first, second, third = read_lines()
    assert (first["read"]["files"], "error" in second, third["read"]["mode"]) == (
        1,
        True,
        "passages",
    )
    assert "other settings" in batch().err[0]
