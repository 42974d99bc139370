"""The benchmarks of kernels, weight formats and methods."""

import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, BertForMaskedLM, BertForSequenceClassification, Dinov2Model

import foveal
from foveal.convert import converted
from foveal.host.native import lib
from foveal.loading.weights import load_plain

from helpers.gguf_files import GgufFile, varied
from helpers.models import SMOL
from helpers.scripts import numbers, row, rows, scripts_in
from helpers.text import prose
from helpers.words import small_bpe

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="several read /proc, or fork"),
]
KEYS_AND_VALUES = 2 * 2 * 2 * 16  # A tiny model's numbers for each token.


def test_every_benchmark_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert scripts_in("benchmarks") <= set(re.findall(r"^def test_(\w+)", tests, re.M))


def test_attention_by_length(run, small_folder):
    out = run(
        f"attention_by_length --model {small_folder} --tokens 700 --lengths 8 700 --threads 1"
    )
    *_, short, long = out.splitlines()
    assert numbers(short)[-1] == 0 < numbers(long)[-1] < 10  # Short contexts are exact.


def test_more_cores(run, small_folder, set_threads):
    out = run(f"more_cores --model {small_folder} --tokens 700 --cores 2 64 --rounds 1")
    few, many = (numbers(line) for line in out.splitlines() if line.startswith("prefill"))
    assert 0 < few[2] <= many[2] < few[3] < many[3]  # Regions, and their tasks.
    model = import_module("more_cores")
    overhead = model.REGION_SECONDS + 5 * model.CLAIM_SECONDS
    assert model.region_seconds([3, 1, 1, 2], 2) == pytest.approx(4, abs=overhead)
    assert model.region_seconds([3, 1, 1, 2], 64) == pytest.approx(3, abs=overhead)
    assert model.region_seconds([5], 64) == 5


def test_decode_attention(run, small_folder):
    out = run(f"decode_attention --model {small_folder} --tokens 1024 --threads 1")
    assert 0 < row(out, "error of a head's output")[0] < 10
    assert 5 < row(out, "keys attended exactly")[0] < 60


def test_delta_rule(run):
    differences = rows(run("delta_rule --tokens 40 --rounds 1 --threads 1"), "their difference")
    assert len(differences) == 6
    assert all(0 < difference < 1e-5 for (difference,) in differences)


def test_orthros(run):
    assert row(run("orthros --tokens 200 --rounds 1"), "differ by")[0] < 1e-5


def test_diffusion(run, save_encoder):
    out = run(f"diffusion --model {save_encoder(BertForMaskedLM)} --tokens 16 --masks 4 --rounds 2")
    assert "16 tokens, 4 masks, filled in 1 pass;" in out


def test_mita(run, save_encoder):
    flags = f"--model {save_encoder(Dinov2Model)} --sides 8 --photos coffee --rounds 1"
    out = run(f"mita agreement {flags}")
    assert row(out, "remainder, 512 keys") == [1, 1]  # With every key, it is exact.
    assert row(out, "shared only")[1] < 1
    assert "every fourth key" in run(f"mita attention {flags}")
    assert "MiTA" in run(f"mita model {flags}")


def test_drafts(run, save_tiny):
    # With weights this small, a tied model repeats its last token, so drafts are right.
    model = save_tiny(initializer_range=0.002, tie_word_embeddings=True)
    out = run(f"drafts --model {model} --characters 500 --new-tokens 20 --rounds 1")
    assert out.count("same answer: True") == 5
    assert all(accepted > 5 for accepted, _ in rows(out, "repeated"))


@pytest.mark.pretrained
def test_sources(run):
    out = run(f"sources pages --model {SMOL} --set tuning --questions 1 --new-tokens 24")
    assert re.search(r"[12] of 2 answers are right.*\n.*first source is the page: [12],", out)
    assert "with them" in run(f"sources cost --model {SMOL} --tokens 99 --new-tokens 3 --rounds 1")


def test_kept_layers(run, small_folder, tmp_path):
    (tmp_path / "a.txt").write_text(prose(6000))
    common = f"--model {small_folder} --results kept.json"
    run(f"kept_layers quality {common} --text a.txt --counts 0 --tokens 64 --contexts 1 --window 8")
    out = run(f"kept_layers speed {common} --tokens 900 --rounds 1 --plot kept.png")
    local, whole = map(numbers, out.splitlines()[-2:])
    assert (local[0], whole[0]) == (0, 2)
    assert local[4] < 900 * 2 * KEYS_AND_VALUES / 1e6 < whole[4]
    assert (tmp_path / "kept.png").read_bytes().startswith(b"\x89PNG")


def test_converted(run, small_folder, tmp_path):
    student = converted.Recipe("linear", window=8, sinks=2).apply(load_plain(small_folder))
    converted.save(tmp_path / "linear", load_plain(small_folder), student, {})
    AutoTokenizer.from_pretrained(small_folder).save_pretrained(tmp_path / "linear")
    out = run(f"converted linear --model {small_folder} --lengths 128 512")
    *_, original, linear = out.splitlines()
    assert (
        float(original.split()[3]) > 512 * 2 * KEYS_AND_VALUES / 1e6 > float(linear.split()[3]) > 0
    )


def test_family_fidelity(run, save_tiny):
    out = run(f"family_fidelity --model {save_tiny('gpt_oss')} --chunks 1")
    assert 0 < row(out, "mean KL from the index")[0] < 0.05
    assert 0 < row(out, "largest difference")[0] < 1e-3


def test_gguf_fidelity(run, tmp_path):
    model, words = varied(), small_bpe()
    model.save_pretrained("original")
    for kind in ("F32", "Q4_0"):
        GgufFile(model, words, kind).write(tmp_path / f"{kind}.gguf")
    out = run("gguf_fidelity F32.gguf Q4_0.gguf --original original --tokens 128 --threads 1")
    (exact, *_, no_cost), (kl, *_, cost) = row(out, "F32.gguf"), row(out, "Q4_0.gguf")
    assert no_cost == 0 <= exact < kl < cost / 10


def test_int4_fidelity(run, save_tiny):
    """Without llama.cpp. Q8_0 is nearly exact, so it shows that a file is read back rightly."""
    source, flags = save_tiny("granite"), "--rivals Q4_0 Q8_0 --tokens 256 --threads 1"
    path = import_module("common").FOLDER / f"{source.name}-Q8_0.gguf"
    import_module("gguf_export").export(source, path)
    *_, ours, plain, wide = run(f"int4_fidelity --model {source} {flags}").splitlines()
    (size, kl, *_), (plain_size, plain_kl, *_) = row(ours, "int4"), row(plain, "Q4_0")
    assert size < plain_size
    assert 0 < 20 * row(wide, "Q8_0")[1] < kl < plain_kl


def test_int4_speed(run, small_folder):
    out = run(f"int4_speed --model {small_folder} --tokens 16 --rounds 1 --threads 1")
    assert row(out, "decode speed of int4 over rot8")[0] > 0
    assert row(out, "int4")[3 + 1] == row(out, "rot8")[3 + 1] > 0  # The cache's size.


def test_gpu_attention(run, small_folder):
    """All that needs no GPU: recording a sample of heads, stretching it, and the audit."""
    pytest.importorskip("triton")
    run(f"gpu_attention --model {small_folder} --tokens 600 --sample 2 --record keys.pt")
    layers = import_module("gpu_keys").stretch(torch.load("keys.pt"), 1200, 1, 4, 2, 32)
    indexes = [foveal.KVIndex(keys, values) for _, keys, values in layers]
    audit = import_module("gpu_attention").audit(layers, indexes, 0.01)
    exact, missed, heavy, error = numbers(audit)
    assert missed == 0 < heavy
    assert exact < 60
    assert error < 10


def test_expert_offload(run, save_tiny):
    model = f"--model {save_tiny('granitemoe', num_local_experts=16)}"
    timed = run(f"expert_offload time {model} --tokens 12 --cold-tokens 3")
    replayed = row(run("expert_offload replay"), "free, 0 drafts, 25%")
    lru = re.search(r"warm, free, 0 drafts, 25%.*?lru .*?([\d.]+)% hits", timed, re.S)
    assert replayed[1] == float(lru[1])  # The replay finds what the model did.
    assert replayed[-1] == max(replayed) > replayed[1]  # The optimum.
    assert "then 50%" in run(f"expert_offload memory {model} --early")


def test_forecast(run, small_folder):
    out = run(f"forecast file --model {small_folder} --window 1024 --memory 2MB --tokens 8")
    kept, forgotten = (hits for hits, *_ in rows(out, "no prefetch"))
    assert forgotten == 0 < kept
    assert rows(out, "previous token")[1][0] > 0
    assert rows(out, "forecast, trained")[1][0] > 0


@pytest.mark.filterwarnings("ignore:the judge hardly ever")
def test_best_of(run, small_folder, set_threads):
    out = run(f"best_of --model {small_folder} --characters 800 --tokens 8 --repeats 1")
    one, _, eight, judged = map(int, re.findall(r"(\d+) passes", out))
    assert one <= eight < 3 * one < judged


def test_steering(run, small_folder, save_encoder):
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    classifier = save_encoder(BertForSequenceClassification, id2label=labels)
    flags = "--prompts 4 --tokens 6 --shares 0.5 --weight 1000"
    out = run(f"steering --model {small_folder} --classifier {classifier} {flags}")
    plain, some, dense = (row(out, gate)[1:3] for gate in ("none", "entropy", "dense"))
    assert plain[0] == 0 < some[0] < dense[0] == 100  # The share steered.
    assert plain[1] < dense[1]  # The reward.


def test_file_backed(run, small_folder):
    out = run(f"file_backed --model {small_folder} --tokens 1024 --share 4 --rounds 2 --threads 1")
    assert "logits identical" in out
    assert [figures[0] for figures in rows(out, "budget None")] == [0]  # All came from the store.
    assert 0 < row(out, "MB read a token")[0] < 100


def test_instruction_sets(run, small_folder):
    before = lib.kernel()
    flags = f"--tokens 600 --rounds 1 --kernels portable {before}"
    out = run(f"instruction_sets --model {small_folder} {flags}")
    assert numbers(out.splitlines()[1])[-3::2] == [1, 1]  # The first, over itself.
    assert (len(rows(out, "prefill")), lib.kernel()) == (4, before)
