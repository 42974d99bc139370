import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, ViTForImageClassification

from foveal.convert import add_virtual_heads, enable_mita
from foveal.convert.transfer import AttentionTransfer, map_loss, warn_of_missing_components
from foveal.errors import FovealError
from foveal.nn.heads import Heads

from helpers.layers import shaken
from helpers.models import tiny

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
IMAGES = {"image_size": 12, "patch_size": 4, "intermediate_size": 20}
TEXT = {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 6, "intermediate_size": 20}
FAMILIES = {
    "vit": IMAGES,
    "dinov2": IMAGES,
    "dinov2_with_registers": IMAGES,
    "clip_vision_model": IMAGES,
    "beit": {**IMAGES, "use_relative_position_bias": True},
    "llama": TEXT,
    "qwen3": TEXT,
    "mistral": {**TEXT, "sliding_window": 3},
    "gemma2": TEXT,
}
SUPPORTED = [family for family in FAMILIES if family != "gemma2"]

pytestmark = pytest.mark.filterwarnings("ignore:the student lacks")


def build(family, **options):
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family] | options)
    return shaken(AutoModel.from_config(config)).eval()


def sample(family):
    if "vocab_size" in FAMILIES[family]:
        return torch.randint(50, (2, 11))
    return torch.randn(2, 3, 12, 12, dtype=torch.float64)


def stock_maps(model, x):
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    return model(x, output_attentions=True).attentions


@torch.enable_grad()
def test_the_loss_equals_a_loop_whatever_hidden_entries_hold():
    ours, theirs = torch.randn(2, 2, 3, 5, 7, dtype=torch.float64)
    mask = torch.rand(2, 1, 5, 7) < 0.6
    mask[0, 0, 2] = False
    ours, theirs = (x.masked_fill(~mask, math.nan).requires_grad_() for x in (ours, theirs))
    rows = zip(*(x.flatten(0, 2) for x in (ours, theirs, mask.expand_as(ours))), strict=True)
    terms = [-b[m].softmax(0) @ a[m].log_softmax(0) for a, b, m in rows if m.any()]
    expected, loss = torch.stack(terms).mean(), map_loss(ours, theirs, mask)
    assert_close(loss, expected)
    loss.backward()
    assert_close(ours.grad, torch.autograd.grad(expected, ours)[0])
    assert theirs.grad is None
    assert map_loss(ours, theirs, torch.zeros(7, dtype=torch.bool)) == 0


@torch.enable_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equal_maps_give_the_entropy_and_no_gradient(dtype):
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    logits = torch.randn(2, 3, 5, 5, dtype=dtype).masked_fill(future, -math.inf).requires_grad_()
    loss = map_loss(logits, logits)
    assert_close(loss, torch.distributions.Categorical(logits=logits.float()).entropy().mean())
    assert torch.autograd.grad(loss, logits)[0].abs().max() < 1e-7


@pytest.mark.parametrize("mask", [torch.ones(5, 5), torch.ones(4, 5, dtype=torch.bool)])
def test_a_bad_mask_is_refused(mask):
    with pytest.raises(FovealError, match="mask must be bool"):
        map_loss(torch.ones(1, 2, 5, 5), torch.ones(1, 2, 5, 5), mask)


@pytest.mark.parametrize("family", SUPPORTED)
def test_a_model_is_unchanged_by_its_own_maps_and_by_distilling(family):
    model, x = build(family), sample(family)
    expected = model(x).last_hidden_state
    assert_close(AttentionTransfer(model, model).copy(x).last_hidden_state, expected)
    output, _ = AttentionTransfer(build(family), model).distil(x)
    assert_close(output.last_hidden_state, expected)


@pytest.mark.parametrize("family", ["vit", "dinov2", "clip_vision_model", "llama", "mistral"])
def test_the_loss_is_that_of_the_stock_maps(family):
    teacher, student, x = build(family, hidden_size=32), build(family), sample(family)
    pairs = zip(stock_maps(teacher, x), stock_maps(student, x), strict=True)
    expected = sum(-torch.xlogy(theirs, ours).sum(-1).mean() for theirs, ours in pairs)
    assert_close(AttentionTransfer(teacher, student).distil(x)[1], expected, rtol=1e-5, atol=0)


def test_a_copy_weighs_the_students_values_by_the_teachers_maps():
    teacher, x = build("mistral", head_dim=10, num_key_value_heads=1), sample("llama")
    student, values, mixed = build("llama"), [], []
    for layer in student.layers:
        layer.self_attn.v_proj.register_forward_hook(lambda _, x, y: values.append(y))
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, x: mixed.append(x[0]))
    AttentionTransfer(teacher, student).copy(x)
    for weights, v, y in zip(stock_maps(teacher, x), values, mixed, strict=True):
        expected = torch.einsum("bhqk,bkhd->bqhd", weights, v.view(2, 11, 2, 6)[:, :, [0, 0, 1, 1]])
        assert_close(y, expected.flatten(2), rtol=0, atol=1e-5)


def test_position_bias_is_not_transferred():
    teacher, student = (build("beit", num_hidden_layers=1) for _ in range(2))
    transfer, x = AttentionTransfer(teacher, student), sample("beit")
    copied, loss = transfer.copy(x)[0], transfer.distil(x)[1]
    shaken(teacher.layers[0].relative_position_bias, 3)
    assert_close(transfer.copy(x)[0], copied)
    shaken(student.layers[0].relative_position_bias, 3)
    assert_close(transfer.distil(x)[1], loss)
    assert not torch.allclose(transfer.copy(x)[0], copied)


@pytest.mark.parametrize("real", [slice(4, None), slice(7)])
def test_padding_is_as_if_absent(real):
    transfer, x = AttentionTransfer(build("llama"), build("llama")), sample("llama")
    mask = torch.zeros_like(x)
    mask[:, real] = 1
    padded = transfer.distil(x, attention_mask=mask)[1], transfer.copy(x, attention_mask=mask)[0]
    assert_close(padded[0], transfer.distil(x[:, real])[1], rtol=1e-5, atol=0)
    assert_close(padded[1][:, real], transfer.copy(x[:, real])[0], rtol=0, atol=1e-5)


@torch.enable_grad()
def test_only_the_student_learns_and_both_are_restored():
    teacher, x = build("vit", hidden_dropout_prob=0.5).train(), sample("vit")
    student = ViTForImageClassification(build("vit").config).double()
    student.set_attn_implementation("eager")
    teacher.embeddings.eval()
    transfer, attention = AttentionTransfer(teacher, student), student.vit.layers[0].attention
    transfer.copy(x, labels=torch.tensor([0, 1])).loss.backward()
    assert attention.v_proj.weight.grad.any()
    assert attention.q_proj.weight.grad is None
    transfer.distil(x)[1].backward()
    assert attention.q_proj.weight.grad.any()
    assert all(p.grad is None for p in teacher.parameters())
    assert transfer.distil(x)[1] == transfer.distil(x)[1]  # No dropout in the teacher.
    assert (teacher.training, teacher.embeddings.training) == (True, False)
    assert [m.config._attn_implementation for m in (teacher, student)] == ["sdpa", "eager"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_attention_heads": 2}, "2 heads and the teacher 4"),
        ({"patch_size": 6}, "5 query tokens and the teacher 10"),
        ({"num_hidden_layers": 3}, "3 softmax attention layers and the teacher 2"),
        ({"num_hidden_layers": 1}, "1 softmax attention layers and the teacher 2"),
    ],
)
def test_a_mismatch_is_named(options, message):
    student = build("vit", **options)
    with pytest.raises(FovealError, match=message):
        AttentionTransfer(build("vit"), student).copy(sample("vit"))
    assert student.config._attn_implementation == "sdpa"


def test_what_would_be_silently_wrong_is_refused():
    student, x = build("llama"), sample("llama")
    with pytest.raises(FovealError, match="caps its logits"):
        AttentionTransfer(build("gemma2"), student).distil(x)
    transfer = AttentionTransfer(build("llama"), student)
    with pytest.raises(FovealError, match="past_key_values"):
        transfer.copy(x, past_key_values=student(x).past_key_values)
    student.train().activation_checkpointing_enable()
    with pytest.raises(FovealError, match="activation_checkpointing_disable"):
        transfer.copy(x)
    with pytest.raises(TypeError, match="transformers model"):
        AttentionTransfer(nn.Linear(2, 2), student)


def missing(teacher, student):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_of_missing_components(teacher, student)
    return str(caught[0].message).split(": ")[1].split(". ")[0] if caught else None


@pytest.mark.parametrize(
    ("teacher", "student", "expected"),
    [
        ("dinov2", "vit", "LayerScale"),
        ("dinov2_with_registers", "dinov2", "register tokens"),
        ("clip_vision_model", "vit", "a norm before the first block"),
        ("beit", "vit", "LayerScale; relative position bias"),
        ("beit", "dinov2", "relative position bias"),
        ("qwen3", "llama", "query/key norms"),
        ("gemma2", "llama", "soft-capped attention logits"),
        ("llama", "vit", "rotary positions"),
        ("vit", "beit", None),
        ("qwen3", "qwen3", None),
    ],
)
def test_missing_components_are_listed(teacher, student, expected):
    assert missing(build(teacher), build(student)) == expected


def test_a_converted_student_is_judged_layer_by_layer():
    teacher = build("qwen3", num_hidden_layers=3)
    student = copy.deepcopy(teacher)
    student.layers[0].self_attn = nn.ModuleDict({"heads": Heads(24, 4)})
    student.layers[2].self_attn = nn.ModuleDict({"heads": Heads(24, 4, rope=None)})
    assert (
        missing(teacher, student) == "query/key norms in layers 0, 2; rotary positions in layer 2"
    )
    assert missing(student, teacher) is None


def test_models_whose_maps_would_not_match_are_refused():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    seq2seq = AutoConfig.for_model("t5", d_model=8, d_kv=4, d_ff=8, num_layers=1, vocab_size=9)
    refused = {
        "decoder inputs": AutoModel.from_config(seq2seq),
        "or patches": AutoModel.from_config(AutoConfig.for_model("vit_mae", **sizes)),
        "converted layers": add_virtual_heads(tiny()),
        "MiTA": enable_mita(AutoModel.from_config(AutoConfig.for_model("vit", **sizes))),
    }
    for reason, model in refused.items():
        with pytest.raises(FovealError, match=reason):
            AttentionTransfer(model, model)
