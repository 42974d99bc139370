import fcntl
import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import foveal
from foveal.convert import trainer
from foveal.errors import FovealError
from foveal.formats import Format
from foveal.loading.opened import open_model
from foveal.loading.prepared.model import PreparedModel
from foveal.tools.check import needles
from foveal.tools.convert import facts
from foveal.tools.convert.corpus import Corpus

from helpers.models import SMOL, assert_same, divergence
from helpers.text import prose

pytestmark = pytest.mark.pretrained
TEXT = prose(6000)
SHORT = [
    "--report-tokens",
    64,
    "--layer-steps",
    2,
    "--logit-steps",
    2,
    "--length",
    32,
    "--window",
    8,
    "--keep",
    0,
]


@pytest.fixture(scope="module")
def folder(save_tiny):
    """With a small vocabulary, since logits are most of what a tiny model's conversion costs."""
    return save_tiny(max_position_embeddings=1200)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def convert(run, folder, monkeypatch):
    monkeypatch.setattr(needles, "ANSWER_TOKENS", 2)
    monkeypatch.setattr(facts, "CONTEXTS", 2)
    Path("a.txt").write_text(TEXT)

    def convert(to, *options, model=folder):
        return run("convert", model, "--to", to, "--text", "a.txt", "-o", "out", *SHORT, *options)

    return convert


@pytest.mark.parametrize("to", ["local", "linear", "hybrid", "orthros"])
def test_the_result_reloads_answers_and_matches_its_report(convert, run, folder, tokenizer, to):
    keep = int(to != "hybrid")
    report = json.loads(convert(to, "--json", "--weights", "float32", "--keep", keep).out)
    assert (len(report["losses"]), len(report["kept"])) == (0 if to == "local" else 4, keep)
    ids = Corpus.of(tokenizer, TEXT, 32).test_passages(64)[: report["passages"]]
    model = foveal.load("out", weights="float32")
    for name, own in {
        "before": AutoModelForCausalLM.from_pretrained(folder),
        "after": model,
    }.items():
        expected = math.exp(own(ids, labels=ids).loss)
        assert report[name]["perplexity"] == pytest.approx(expected, rel=1e-3)
    if to != "orthros":
        per_token = 2 * 2 * 2 * 16 * 2
        assert 0 <= report["control"]["cache_bytes"] - report["after"]["cache_bytes"] < per_token
    assert 0 < divergence(foveal.load("out")(ids).logits, model(ids).logits) < 0.02

    Path("b.txt").write_text(prose(2500))
    ask = ["ask", "b.txt", "-q", "Why?", "--model", "out", "--max-new-tokens", 4, "--json"]
    cold, warm, plain = (json.loads(run(*ask, *more).out) for more in ([], [], ["--no-cache"]))
    assert "| converted attention |" in run(*ask).err[-1]
    assert isinstance(open_model("out", "rot8")._start, PreparedModel)  # So it needs no torch.
    assert cold["answer"] == warm["answer"] == plain["answer"]
    assert cold["cached_tokens"] == 0 < 500 < warm["cached_tokens"]


def test_the_table_and_the_folder(convert, run):
    result = convert("hybrid", "--softmax-every", 2)
    assert result.err[0].startswith("warning: the student lacks components of the teacher")
    for row in ("perplexity", "needles found", "cache, MB", "prefill", "decoding", "Perplexity is"):
        assert row in result.out
    assert {path.name for path in Path("out").glob("*.safetensors")} == {
        "conversion.safetensors",
        "model.backbone.safetensors",
    }
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1
    assert "so is the baseline" in run("check", "a.txt", "--model", "out", "--max-tokens", 9).err[0]
    with pytest.raises(OSError, match="no file named"):  # It would be the original, unawares.
        AutoModelForCausalLM.from_pretrained("out")
    assert "already converted" in convert("linear", "-o", "again", model="out").err[0]
    file = Path("out/conversion.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(FovealError, match="fails its checksum"):
        foveal.load("out")
    file.unlink()
    with pytest.raises(FovealError, match=r"no conversion\.safetensors"):
        foveal.load("out")


def test_an_interrupted_run_resumes_and_a_finished_one_only_reports(convert, folder, monkeypatch):
    whole = json.loads(convert("linear", "--json", "-o", "whole").out)
    match_logits, calls = trainer.match_logits, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return match_logits(*arguments)

    monkeypatch.setattr(trainer, "match_logits", interrupted)
    stopped = convert("linear")
    assert (stopped.code, "same command" in stopped.err[-1]) == (130, True)
    with pytest.raises(FovealError, match="unfinished"):
        foveal.load("out")
    assert "sinks 8, not 3" in convert("linear", "--sinks", 3).err[-1]
    assert "keep 0, not 1" in convert("linear", "--keep", 1).err[-1]
    config = Path(shutil.copytree(folder, "other"), "config.json")
    config.write_text(config.read_text().replace("10000.0", "50000.0"))
    assert "another model" in convert("linear", model="other").err[-1]
    other = AutoModelForCausalLM.from_pretrained(folder)
    other.lm_head.weight.data *= 3
    other.save_pretrained("other")
    assert "another model" in convert("linear", model="other").err[-1]
    held = os.open("out", os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    assert "another run is writing" in convert("linear").err[-1]
    os.close(held)
    Path("out/.foveal-killed").mkdir()
    Path("out/.tmpkilled").touch()
    for _ in range(2):
        assert json.loads(convert("linear", "--json").out)["losses"] == whole["losses"]
        assert len(calls) == 4
    assert sorted(os.listdir("out")) == sorted(os.listdir("whole"))  # noqa: PTH208
    ids = torch.arange(40)[None]
    assert torch.equal(foveal.load("out")(ids).logits, foveal.load("whole")(ids).logits)
    Path("a.txt").write_text(TEXT + " More.")
    assert "another text" in convert("linear").err[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--text", "missing.txt"], "missing.txt"),
        (["--length", 1100], "give more text"),
        (["--length", 1300], "window is 1200"),
        (["--window", 30], "teach nothing"),
        (["--keep", 2], "has 2 layers"),
        (["--softmax-every", 2], "is for --to hybrid"),
        (["--device", "abacus"], "cannot train on 'abacus'"),
        (["--device", "meta"], "cannot train on 'meta'"),
        (["--text", "."], "lies in the text"),
        (["-o", "."], "holds other files"),
        (["-o", __file__], "cannot use the folder"),
        (["-o", f"{__file__}/out"], "cannot make"),
        (["--rate", "inf"], "finite"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(convert, options, message):
    result = convert("linear", *options)
    assert result.code
    assert len(result.err) == 1
    assert message in result.err[0]
    assert [path.name for path in Path().iterdir()] == ["a.txt"]


def test_a_checkpoint_of_version_1_resumes_with_no_layer_kept(convert, run, folder, monkeypatch):
    whole = json.loads(convert("linear", "--json", "-o", "whole").out)
    save = trainer.Trainer.save

    def as_version_1(self, path, settings):
        save(self, path, {key: value for key, value in settings.items() if key != "kept"})
        if self.losses:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "TRAINING", Format("foveal-training", 1))
        patch.setattr(trainer.Trainer, "save", as_version_1)
        assert convert("linear").code == 130
    command = "convert", folder, "--to", "linear", "--text", "a.txt", "-o", "out", "--json"
    resumed = json.loads(run(*command, *SHORT[:-2]).out)  # Without --keep.
    assert (resumed["kept"], resumed["losses"]) == ([], whole["losses"])


def test_passages_open_as_the_tokenizer_opens_a_text(tokenizer):
    class WithOpening:
        bos_token_id = 7

        def encode(self, text, add_special_tokens=True, **options):
            return [7] * add_special_tokens + [10 + i for i, _ in enumerate(text)]

    corpus = Corpus.of(WithOpening(), "x" * 15, 5)
    assert corpus.training.tolist() == [[7, 10, 11, 12, 13], [7, 14, 15, 16, 17]]
    assert corpus.test_passages(99).tolist() == [[7, 20, 21, 22, 23]]
    assert not len(Corpus.of(tokenizer, TEXT, 32).opening)


def test_a_pretrained_model_keeps_its_logits_within_the_window(convert, monkeypatch):
    monkeypatch.setattr(needles, "ANSWER_TOKENS", 16)
    options = ["--layer-steps", 1, "--logit-steps", 1, "--window", 16, "--report-tokens", 48]
    report = json.loads(convert("linear", "--json", *options, model=SMOL).out)
    assert report["before"]["perplexity"] < report["after"]["perplexity"] < 200
    assert report["before"]["needles_found"] > report["after"]["needles_found"] == 0
    assert Path("out/model.backbone.safetensors").stat().st_size < 280e6  # Still bfloat16.
    ids = torch.arange(1000, 1024)[None]
    original = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ours = foveal.load("out", weights="float32")
    assert_same(ours(ids).logits / 10, original(ids).logits / 10)
