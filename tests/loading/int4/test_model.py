"""Whole models, rounded to int4."""

import copy
import subprocess
import sys
import weakref
from itertools import groupby

import pytest
import torch
from transformers import AutoTokenizer

import foveal
from foveal import progress
from foveal.engine.sample import reference_text
from foveal.errors import FovealError
from foveal.loading.int4 import calibration, moments
from foveal.loading.int4.calibration import calibration_ids
from foveal.loading.int4.matrices import find_matrices
from foveal.loading.int4.model import round_to_int4
from foveal.loading.int4.probes import measure
from foveal.loading.weights import load_plain

from helpers.models import EXPERTS, HYBRID, LATENT, SHARING, SMOL, divergence, tiny
from helpers.rounding import plainly_rounded


@pytest.fixture(scope="module")
def words(small_folder):
    return AutoTokenizer.from_pretrained(small_folder)


@pytest.fixture(autouse=True)
def short_passages(monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_LENGTH", 24)


def model_for(words, family="llama", **changes):
    return tiny(family, vocab_size=len(words), **changes).requires_grad_(False)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 100}),
        ("qwen2", {"hidden_size": 224}),
        ("granitemoe", {}),
        ("mixtral", EXPERTS),
        ("phi3", {}),
        ("gemma3_text", {}),
        ("gemma4_text", SHARING | {"vocab_size_per_layer_input": 1024}),
        ("gpt_oss", {}),
        ("gpt2", {"head_dim": ..., "num_key_value_heads": ...}),
        ("deepseek_v3", LATENT),
        ("qwen3_5_text", HYBRID),
        ("mamba", {}),
    ],
)
def test_it_is_closer_than_plain_rounding(words, family, changes):
    model = model_for(words, family, initializer_range=0.05, **changes)
    ids = torch.randint(len(words), (4, 40))
    expected, plain = model(ids).logits, plainly_rounded(model)(ids).logits
    limit = 1 if family == "mamba" else 0.9  # Mamba has no matrix that Q4_K_M would widen.
    round_to_int4(model, words)
    assert 0.05 < divergence(model(ids).logits, expected) / divergence(plain, expected) < limit


def test_sensitivity_predicts_the_kl_of_noise_in_each_matrix(words, monkeypatch):
    monkeypatch.setattr(moments, "_RANK", 0)  # No feedback cancels this noise.
    # Every token takes all four experts, since a gradient does not show a flipped choice.
    changes = {"num_experts_per_tok": 4, "tie_word_embeddings": True, "initializer_range": 0.05}
    model = model_for(words, "granitemoe", **changes)
    ids = torch.randint(len(words), (3, 128))
    expected, found = model(ids).logits, find_matrices(model)
    measure(model, found, ids, lambda matrix: None)
    for path in ("embed_tokens", "layers.0.self_attn.v_proj", "layers.1.block_sparse_moe.experts"):
        matrices, noise = found[f"model.{path}"], 0.03
        originals = [matrix.weight.clone() for matrix in matrices]
        for matrix in matrices:
            matrix.weight += noise * matrix.weight.std() * torch.randn(matrix.shape)
        kl = divergence(model(ids).logits, expected)
        for matrix, original in zip(matrices, originals, strict=True):
            matrix.weight.copy_(original)
        # Half of the Hessian, for each token, and with a group's energy shared by its 32 weights.
        predicted = sum(x.sensitivity for x in matrices) * noise**2 / (2 * ids.numel() * 32)
        assert 0.5 < predicted / kl < 2, path


def test_experts_that_no_token_chooses_are_rounded_well(words):
    model = model_for(words, "mixtral", num_local_experts=3, num_experts_per_tok=1)
    mixture = model.model.layers[0].mlp
    mixture.gate.weight.zero_()  # Every token then chooses the same expert.
    expected = {name: x.clone() for name, x in mixture.experts.state_dict().items()}
    round_to_int4(model, words)
    for name, found in mixture.experts.state_dict().items():
        errors = (found - expected[name]).square().mean((1, 2)) / expected[name].square().mean()
        assert errors.max() < 0.009


def test_no_byte_depends_on_threads_or_seeds(words, set_threads):
    first = model_for(words, "granitemoe", hidden_size=256, intermediate_size=288).bfloat16()
    second = copy.deepcopy(first)
    for model, threads in ((first, 1), (second, 3)):
        set_threads(threads)
        state = torch.manual_seed(threads).get_state()
        round_to_int4(model, words)
        assert torch.get_num_threads() == threads
        assert torch.equal(torch.get_rng_state(), state)
    packed = [name for name, _ in first.named_buffers() if name.endswith("packed")]
    assert len(packed) == 12
    assert all(torch.equal(first.get_buffer(name), second.get_buffer(name)) for name in packed)


def test_each_step_reports_until_it_is_done(words):
    reports = []
    with progress.listening(lambda step: reports.append((step.name, step.done, step.total))):
        round_to_int4(model_for(words), words)
    steps = [(step, [x[1] / x[2] for x in own]) for step, own in groupby(reports, lambda x: x[0])]
    assert [step for step, _ in steps] == [
        "Measuring the weights",
        "Measuring their effects",
        "Rounding the weights",
    ]
    for _, shares in steps:
        assert shares == sorted(shares)
        assert shares.index(1) == len(shares) - 2 > 10  # The last report is the step's end.


def test_activations_kept_for_gradients_do_not_grow_with_depth(words):
    def kept_bytes(layers):
        model, sizes = model_for(words, num_hidden_layers=layers), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes) or x.detach(), lambda x: x
        ):
            measure(model, find_matrices(model), torch.ones(1, 10).long(), lambda matrix: None)
        assert not any("forward" in vars(module) for module in model.modules())
        return sum(sizes)

    assert kept_bytes(3) - kept_bytes(1) <= 2 * 10 * 96 * 4  # But for each layer's input.


def test_originals_are_freed_as_they_are_replaced(words):
    model, alive = model_for(words, "mixtral", **EXPERTS), []
    first = weakref.ref(model.model.layers[0].mlp.experts.down_proj.untyped_storage())
    with progress.listening(lambda step: alive.append(first() is not None)):
        round_to_int4(model, words)
    assert alive[0]
    assert not alive[-3]


def test_the_text_does_not_depend_on_the_date(words):
    dated = copy.deepcopy(words)
    dated.chat_template = "{{ strftime_now('%f') }}" + words.chat_template
    assert torch.equal(calibration_ids(dated, None), calibration_ids(dated, None))
    assert "<start>user" in dated.decode(calibration_ids(dated, None)[2])


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('no') }}",
        "{{ messages[0].content + 1 }}",
        "{% for part in messages[0].content %}{{ part.text }}{% endfor %}<end>",
        {"tool_use": "no default"},
    ],
)
def test_a_template_that_fails_or_drops_the_text_gives_way_to_plain_text(words, template):
    plain, odd = copy.deepcopy(words), copy.deepcopy(words)
    plain.chat_template, odd.chat_template = None, template
    assert calibration_ids(plain, 10).shape == (16, 10)
    assert torch.equal(calibration_ids(odd, 10), calibration_ids(plain, 10))


@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        ("mlp.up_proj", float("nan"), "layers.1.mlp.up_proj.weight holds NaN"),
        ("mlp.up_proj", -1e9, "values beyond"),
        ("input_layernorm", float("inf"), "NaN or infinity at model.layers.1.self_attn.q_proj"),
    ],
)
def test_numbers_that_cannot_be_rounded_are_refused(words, tensor, value, message, set_threads):
    model = model_for(words)
    model.model.layers[1].get_submodule(tensor).weight.view(-1)[5] = value
    set_threads(2)
    with pytest.raises(FovealError, match=message):
        round_to_int4(model, words)
    assert torch.get_num_threads() == 2


def test_another_models_tokenizer_is_refused(words):
    with pytest.raises(FovealError, match="its tokenizer does not fit it"):
        round_to_int4(tiny(), words)


def test_it_loads_where_gradients_are_off(small_folder):
    ids = torch.arange(30)[None]
    with torch.inference_mode():
        found = foveal.load(small_folder, weights="int4")(ids).logits
    assert torch.equal(found, foveal.load(small_folder, weights="int4")(ids).logits)


@pytest.mark.slow
@pytest.mark.pretrained
def test_a_real_model_has_a_third_of_plain_roundings_kl(tokenizer, monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_LENGTH", 64)
    ids, plain = torch.tensor([tokenizer.encode(reference_text()[:800])]), load_plain(SMOL)
    expected = plain(ids).logits
    ours = divergence(foveal.load(SMOL, weights="int4")(ids).logits, expected)
    assert 0 < ours < divergence(plainly_rounded(plain)(ids).logits, expected) / 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives mapped pages back")
def test_rounding_never_holds_the_float_weights(save_tiny):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8}
    folder = save_tiny(**sizes, num_hidden_layers=16)
    code = """
import sys, transformers.models.llama.modeling_llama
from transformers import AutoTokenizer
from foveal.loading.int4 import calibration, model
from foveal.loading.weights import load_plain
from foveal.system import peak_memory
calibration._MAX_LENGTH = 16  # Or the activations would outweigh so small a model.
tokenizer, before = AutoTokenizer.from_pretrained(sys.argv[1]), peak_memory()
model.round_to_int4(load_plain(sys.argv[1], "auto"), tokenizer)
print(peak_memory() - before)
"""
    peak = int(subprocess.check_output([sys.executable, "-c", code, folder]))
    assert peak < 0.5 * (folder / "model.safetensors").stat().st_size
