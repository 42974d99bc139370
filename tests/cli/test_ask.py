import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import foveal
from foveal.documents.document import Document
from foveal.engine.lookup import Lookup
from foveal.hf.tokenizer import wrap_tokenizer
from foveal.ops.native import lib
from foveal.session.prompt import build_prompt

from helpers.models import SMOL
from helpers.text import prose

pytestmark = pytest.mark.pretrained

FOVEAL = Path(sys.executable).parent / "foveal"


def test_a_real_model_finds_a_fact_in_standard_input():
    text = prose(6000)
    foveal.SharedModel(SMOL).load()  # Prepares it, so that the command starts warm.
    result = subprocess.run(
        [
            FOVEAL,
            "ask",
            "-",
            "-q",
            "What is the vault code?",
            "--model",
            SMOL,
            "--json",
            "--max-new-tokens",
            "20",
        ],
        input=f"{text[:3000]}\n\nThe vault code is 7391.\n\n{text[3000:]}",
        capture_output=True,
        text=True,
        check=True,
    )
    answer = json.loads(result.stdout)
    assert "7391" in answer["answer"]
    assert answer["prompt_tokens"] > 1200
    assert 0 < answer["exact_fraction"] < 0.4
    assert answer["kernel"] == lib.kernel()


def test_streams_what_the_plain_model_would_say(run, folder, tokenizer):
    documents = [Document("a.txt", prose(2500)), Document("b.md", "Second.")]
    for document in documents:
        Path(document.name).write_text(document.text)
    ids = torch.tensor([build_prompt(wrap_tokenizer(tokenizer), documents, "Why?", "Be brief.")])
    plain = AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=8)
    options = [
        "--threshold",
        0,
        "--max-new-tokens",
        8,
        "--system",
        "Be brief.",
        "--threads",
        1,
        "--weights",
        "float32",
    ]
    result = run("ask", "a.txt", "b.md", "-q", "Why?", "--model", folder, *options)
    assert (result.code, result.out) == (0, tokenizer.decode(plain[0, -8:]) + "\n")
    (line,) = result.err
    assert re.fullmatch(
        rf"{ids.shape[1]} prompt tokens at \d+/s \| 8 new tokens at [\d.]+/s \(stopped at the "
        rf"limit\) \| 100.0% of keys attended exactly \| {lib.kernel()} kernel, \w+, 1 thread",
        line,
    )


def test_temperature_samples(run, folder):
    Path("a.txt").write_text("Text.")
    command = ["ask", "a.txt", "-q", "Why?", "--model", folder, "--max-new-tokens", 5]
    assert run(*command).out == run(*command, "--temperature", 1e-40).out
    assert run(*command, "--temperature", 2).out != run(*command, "--temperature", 2).out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 3}, "lacks 9 tensors"),
        ({"vocab_size": 100}, "do not belong together"),
    ],
)
def test_a_checkpoint_at_odds_with_itself_is_refused(run, folder, change, cause):
    Path("a.txt").write_text("Text.")
    config = Path(shutil.copytree(folder, "copy"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    result = run("ask", "a.txt", "-q", "Why?", "--model", "copy")
    assert (result.code, result.out) == (1, "")
    assert cause in result.err[-1]


def test_a_terminal_gets_a_progress_bar(small_folder, tmp_path):
    (tmp_path / "a.txt").write_text(prose(3000))
    foveal.Session(small_folder).read()  # Prepares it, so that the command starts warm.
    ours, theirs = pty.openpty()
    # A tiny model would be done before the first bar is due.
    code = "from foveal.cli import main, progress; progress._DRAW_SECONDS = 0; main()"
    command = [sys.executable, "-c", code, "ask", tmp_path / "a.txt", "-q", "Why?"]
    command += ["-m", small_folder, "--max-new-tokens", "2"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert re.search(rb"\rReading \[#+-+\] 512/\d+ tokens, \d:\d\d:\d\d left", screen)
    assert b"prompt tokens" in screen.splitlines()[-1]


@pytest.mark.parametrize("over", [-1, 0, 1])
def test_the_window_is_exact(run, folder, tokenizer, over):
    frame = len(build_prompt(wrap_tokenizer(tokenizer), [Document("a.txt", "1")], "Why?")) - 1
    Path("a.txt").write_text("1" * (1200 + over - frame))
    if over > 0:  # Refused before the weights are looked for.
        folder = shutil.copytree(folder, "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    result = run("ask", "a.txt", "-q", "Why?", "--model", folder, "--json", "--whole")
    if over > 0:
        assert result.code == 1
        assert "1201 tokens but the model's window is 1200" in result.err[0]
    else:
        answer = json.loads(result.out)
        assert (answer["prompt_tokens"], answer["new_tokens"]) == (1200 + over, 1 - over)
        assert answer["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.txt -q Why", "missing.txt: no such file"),
        ("empty.txt -q Why", "empty.txt is empty"),
        ("weights -q Why", "weights is a GGUF model"),
        ("- - -q Why", "only once"),
        ("a.txt", "--question"),
        ("a.txt --question=", "the question is empty"),
        ("a.txt -q Why --model model.gguf", "there is no file"),
        ("a.txt -q Why --model weights", "weights is truncated"),
        ("a.txt -q Why --model a.txt", "is a file"),
        ("a.txt -q Why --model .", "no config.json"),
        ("a.txt -q Why --model no/such/model", "cannot find the model no/such/model"),
        ("a.txt -q Why --model broken", "cannot load the configuration of broken"),
        ("a.txt -q Why --model vit", "not a causal language model"),
        ("a.txt -q Why --model bert", "not a causal language model"),
        ("a.txt -q Why --model awq", "already quantised"),
        ("a.txt -q Why --model bare", "tokenizer's files missing"),
        ("a.txt -q Why --model " + "x" * 300, "too long"),
        ("a.txt -q Why --weights int3", "--weights"),
        ("a.txt -q Why --threshold 2", "--threshold"),
        ("a.txt -q Why --threshold nan", "--threshold"),
        ("a.txt -q Why --temperature inf", "--temperature"),
        ("a.txt -q Why --temperature -1", "--temperature"),
        ("a.txt -q Why --threads 0", "--threads"),
        ("a.txt -q Why --max-new-tokens many", "--max-new-tokens"),
        ("a.txt -q Why --fast", "--fast"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments, cause):
    files = {
        "a.txt": b"Text.",
        "empty.txt": b" \n",
        "weights": b"GGUF\3\0\0\0",
        "broken/config.json": b"{",
        "bert/config.json": b'{"model_type": "bert"}',
        "awq/config.json": b'{"model_type": "llama", "quantization_config": {"bits": 4}}',
        "bare/config.json": b'{"model_type": "qwen2"}',
        "vit/config.json": b'{"model_type": "vit"}',
    }
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)
    result = run("ask", *arguments.split())
    (line,) = result.err
    assert cause in line
    assert (bool(result.code), result.out) == (True, "")


def test_a_memory_budget(run, folder):
    Path("a.txt").write_text(prose(4000))
    command = ["ask", "a.txt", "-q", "Why?", "--model", folder, "--max-new-tokens", 5, "--no-cache"]
    assert run(*command, "--memory", "2MB").out == run(*command).out != ""
    for size, cause in {"100KB": "needs at least 1MB", "lots": "--memory takes a size"}.items():
        result = run(*command, "--memory", size)
        assert (result.code, result.out, len(result.err)) == (1, "", 1)
        assert cause in result.err[0]


def test_drafts_are_counted_and_change_no_answer(run, folder, monkeypatch):
    monkeypatch.setattr(Lookup, "guesses", lambda self: iter([(5, 1.0), (6, 1.0)]))
    Path("a.txt").write_text(prose(500))
    ask = ["ask", "a.txt", "-q", "Why?", "--model", folder, "--max-new-tokens", 20, "--json"]
    plain, drafted = run(*ask, "--draft", "none"), run(*ask)
    assert json.loads(drafted.out)["answer"] == json.loads(plain.out)["answer"]
    assert json.loads(drafted.out)["drafted_tokens"] == 2 * 18 + 1
    assert "drafted ones accepted" in drafted.err[-1]
    assert "drafted" not in plain.err[-1]
