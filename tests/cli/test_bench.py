import json
from pathlib import Path

import pytest

from foveal.tools.bench import race as bench

from helpers.models import LONGROPE

pytestmark = pytest.mark.pretrained


def test_reports_each_engine_at_each_length(run, folder, forking, monkeypatch):
    monkeypatch.setattr(bench, "_BANDWIDTH_BYTES", 1 << 20)
    options = ["--lengths", "1024,64", "--engines", "foveal,transformers", "--plot", "speed.svg"]
    options += ["--threads", 1]
    timings = json.loads(run("bench", "--model", folder, "--json", *options).out)["timings"]
    order = [(timing["engine"], timing["tokens"]) for timing in timings]
    assert order == [("foveal", 64), ("transformers", 64), ("foveal", 1024), ("transformers", 1024)]
    ours, theirs = timings[2:]
    floats = 2 * 2 * 2 * 16  # Layers, keys and values, heads, channels.
    assert theirs["cache_bytes_per_token"] == 4 * floats
    assert 2 * floats < ours["cache_bytes_per_token"] < 3 * floats
    weights = 49152 * 96 + 2 * 96 * (96 + 32 + 32 + 96 + 3 * 64)
    assert theirs["bytes_read_per_token"] == pytest.approx(4 * (weights + 1024 * floats), rel=1e-3)
    padded = weights * 128 / 96  # To whole groups of 64 channels.
    assert 1.02 * padded < ours["bytes_read_per_token"] < 1.15 * padded
    assert ours["prefill_seconds"] > timings[0]["prefill_seconds"]  # It includes the shorter one.
    assert all(word in Path("speed.svg").read_text() for word in ("Prefill", "transformers"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--lengths 0", "--lengths takes"),
        ("--lengths 5,x", "--lengths takes"),
        ("--lengths 5000", "window is 1200"),
        ("--engines llama", "--engines takes"),
        ("--plot speed.txt", "name a .png"),
        ("--plot nowhere/speed.png", "folder that exists"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(run, folder, options, cause):
    result = run("bench", "--model", folder, *options.split())
    (line,) = result.err
    assert (result.code, cause in line) == (1, True)


@pytest.mark.parametrize(
    ("family", "changes", "lengths"),
    [("mamba", {"intermediate_size": ...}, [20, 595]), ("phi3", LONGROPE, [20, 601])],
)
def test_models_that_forget_or_change_frequencies(
    run, save_tiny, forking, monkeypatch, family, changes, lengths
):
    monkeypatch.setattr(bench, "_BANDWIDTH_BYTES", 1 << 20)
    monkeypatch.setattr(bench, "DECODE_ROUNDS", 2)
    options = ["--lengths", "20,595", "--engines", "foveal,transformers", "--json", "--threads", 1]
    result = run("bench", "--model", save_tiny(family, **changes), *options)
    assert [timing["tokens"] for timing in json.loads(result.out)["timings"][::2]] == lengths
    assert sum("runs through transformers" in line for line in result.err) == (family == "mamba")
