import pytest
import torch
from torch import nn
from torch.testing import assert_close

from foveal.errors import FovealError
from foveal.nn.attention import Attention
from foveal.nn.heads import Heads
from foveal.nn.virtual_heads import VirtualHeadAttention

from helpers.layers import DIM, CausalContract, in_pieces, inputs, rotated, shaken


def make(groups=2, bias=True, **options):
    heads = Heads(DIM, 6, num_kv_heads=groups, head_dim=8, bias=bias)
    heads.q_norm, heads.k_norm = nn.RMSNorm(8), nn.RMSNorm(8)
    return shaken(VirtualHeadAttention(heads, **options))


class TestContract(CausalContract):
    @pytest.fixture
    def layer(self):
        return make()


@pytest.mark.parametrize("groups", [1, 2, 3])
def test_values_equal_the_equations_head_by_head(groups):
    layer, x = make(groups, rank=2), inputs(1, 37)
    heads = layer.heads
    shared, k, v = (p(x[0]).split(8, -1) for p in (heads.q_proj, heads.k_proj, heads.v_proj))
    future, outputs = torch.ones(37, 37, dtype=torch.bool).triu(1), []
    for group in range(groups):
        for q in shared:
            scores = rotated(heads.q_norm(q @ layer.premix[group]))
            scores = scores @ rotated(heads.k_norm(k[group])).T / 8**0.5
            outputs.append(scores.masked_fill(future, -torch.inf).softmax(-1) @ v[group])
    postmix = torch.eye(6) + layer.postmix_u @ layer.postmix_v.T
    mixed = [sum(postmix[h, j] * outputs[h] for h in range(6)) for j in range(6)]
    assert_close(layer(x)[0][0], heads.o_proj(torch.cat(mixed, -1)), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("groups", "bias"), [(1, True), (2, False), (2, True), (3, True)])
def test_folding_keeps_outputs_and_states(groups, bias):
    layer, x = make(groups, bias), inputs(2, 37)
    folded, (expected, _) = layer.fold(), layer(x)
    assert type(folded) is Attention
    assert_close(in_pieces(folded, x, range(30, 37))[0], expected)
    assert_close(folded(x[:, 20:], layer(x[:, :20])[1])[0], expected[:, 20:])


def test_a_half_precision_fold_is_rounded_once():
    layer = make().bfloat16()
    folded = layer.fold()
    assert_close(folded.state_dict(), layer.float().fold().bfloat16().state_dict(), atol=0, rtol=0)


def test_neither_the_heads_nor_the_fold_share_weights_with_the_layer():
    heads, x = Heads(DIM, 4, num_kv_heads=2).double(), inputs(1, 9)
    layer = VirtualHeadAttention(heads)
    others = [Attention(heads), layer.fold()]
    before = [other(x)[0] for other in others]
    shaken(layer)
    assert_close([other(x)[0] for other in others], before)


@torch.enable_grad()
def test_it_starts_near_the_identity_with_half_the_queries_and_can_leave_it():
    heads = Heads(128, 8, num_kv_heads=2)
    layer = VirtualHeadAttention(heads)
    assert layer.heads.q_proj.weight.shape == (64, 128)
    assert layer.postmix_u.shape == (8, 2)
    assert (layer.premix - torch.eye(16)).std().item() == pytest.approx(0.1 / 4, rel=0.15)
    assert torch.equal(layer.fold().heads.o_proj.weight, heads.o_proj.weight)
    y, state = layer(torch.randn(1, 11, 128))
    assert state.nbytes == 11 * 4 * 16 * 4
    y.square().sum().backward()
    assert layer.postmix_v.grad.all()
    assert layer.premix.grad.all()


def test_mistakes_are_named():
    with pytest.raises(FovealError, match="rank must be"):
        make(rank=0)
    with pytest.raises(FovealError, match="share one query"):
        make(groups=6)
    layer = make()
    layer.heads.o_proj = nn.Sequential(layer.heads.o_proj)
    with pytest.raises(FovealError, match="not Sequential"):
        layer.fold()
