import ctypes
import json
import re
from pathlib import Path

import pytest

from foveal import progress
from foveal.loading.int4 import calibration
from foveal.ops.native import lib
from foveal.tools.check import needles
from foveal.tools.check import run as check

from helpers.gguf_files import GgufFile, varied
from helpers.text import prose
from helpers.words import small_bpe


@pytest.fixture
def report(run, save_tiny, monkeypatch):
    folder = save_tiny(max_position_embeddings=1400)
    monkeypatch.setattr(check, "POSITIONS", 100)
    monkeypatch.setattr(needles, "ANSWER_TOKENS", 2)  # A random model finds none in any case.

    def report(*options, characters=2400):
        Path("a.txt").write_text(prose(characters))
        return run("check", "a.txt", "--model", folder, *options)

    return report


def test_attention_and_weights_are_measured_apart(report):
    coarse, exact = (json.loads(report("--json", "--threshold", t).out) for t in (0.05, 0))
    assert exact["attention"]["mean_kl"] < 1e-5 < 1e-4 < coarse["attention"]["mean_kl"] < 0.05
    assert coarse["attention"]["mean_kl"] < coarse["attention"]["p99_kl"]
    assert coarse["weights"] == exact["weights"]
    assert 1e-5 < coarse["weights"]["mean_kl"] < coarse["combined"]["mean_kl"]
    assert coarse["exact_fraction"] < exact["exact_fraction"] == 1
    assert coarse["audit"]["missed_keys"] == 0 < coarse["audit"]["heavy_keys"]
    assert (coarse["index_unused"], exact["index_unused"]) == (None, "the threshold is 0")
    assert [needle["depth"] for needle in coarse["needles"]] == [0.1, 0.3, 0.5, 0.7, 0.9]


def test_a_damaged_kernel_shows(report, monkeypatch):
    sound = json.loads(report("--json", "--weights", "float32").out)
    attention = lib.attention

    def damaged(index, length, mask, query, scale, threshold, out, *rest):
        counts = attention(index, length, mask, query, scale, 1.0, out, *rest)
        ctypes.memset(out[0], 0, 4 * out[1] * out[2] * 16 // 2)
        return counts

    monkeypatch.setattr(lib, "attention", damaged)
    result = report("--json", "--weights", "float32")
    broken = json.loads(result.out)
    assert (result.code, broken["weights"]) == (3, None)
    assert broken["attention"]["mean_kl"] > 100 * sound["attention"]["mean_kl"]
    assert broken["attention"]["top1_agreement"] < 0.7 < sound["attention"]["top1_agreement"]
    assert broken["audit"]["missed_keys"] > 0
    assert broken["audit"]["mean_error"] > 2 * sound["audit"]["mean_error"]


def test_a_short_text_is_said_to_be_short(report):
    result = report(characters=300)
    assert "The index was not tested: the text is too short" in result.out
    assert "Audit" not in result.out


def test_a_long_text_is_cut_with_a_warning(report):
    result = report("--weights", "float32", characters=20_000)
    assert result.code == 0
    assert result.err[0].startswith("warning: checking the first")
    audit = r"Audit of [1-9]\d* queries: 0 of [1-9]\d* heavy keys missed; "
    assert re.search(rf"^{audit}mean error of a head's output \d\.\d\d%$", result.out, re.M)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_int4_is_rounded_once_and_drifts_further(run, save_tiny, monkeypatch, family):
    folder, steps = save_tiny(family), []
    monkeypatch.setattr(needles, "ANSWER_TOKENS", 2)
    monkeypatch.setattr(calibration, "_MAX_LENGTH", 24)
    Path("a.txt").write_text(prose(1500))
    command = "check", "a.txt", "--model", folder, "--json", "--threshold", 0.05
    wide = json.loads(run(*command).out)
    with progress.listening(lambda step: step.is_over and steps.append(step.name)):
        narrow = json.loads(run(*command, "--weights", "int4").out)
    assert steps.count("Measuring the weights") == 1
    assert narrow["weights"]["mean_kl"] > 5 * wide["weights"]["mean_kl"]
    assert narrow["exact_fraction"] < 1
    assert narrow["baseline"] == "the float32 model"


def test_a_gguf_is_compared_with_its_own_weights(run, monkeypatch):
    monkeypatch.setattr(needles, "ANSWER_TOKENS", 2)
    GgufFile(varied(), small_bpe(), "Q4_0").write(Path("m.gguf"))
    Path("a.txt").write_text(prose(300))
    assert "Against the file's weights in float32" in run("check", "a.txt", "--model", "m.gguf").out
    report = json.loads(run("check", "a.txt", "--model", "m.gguf", "--json").out)
    assert 0 < report["weights"]["mean_kl"] < 0.01  # Only the inputs are rounded.
