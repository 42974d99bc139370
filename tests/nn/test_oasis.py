import pytest
import torch
from torch.testing import assert_close

from foveal.errors import FovealError
from foveal.nn.heads import Heads
from foveal.nn.oasis import DepthRouter, OasisStack, Softmax1Attention, softmax1

from helpers.layers import DIM, CausalContract, LargestTensor, inputs, rotated, shaken


def stack(depth, **options):
    heads = (Heads(DIM, 4, num_kv_heads=2) for _ in range(depth))
    layer = shaken(OasisStack(heads, mlp_dim=16, **options), 0.05)
    for name, parameter in layer.named_parameters():
        if name.endswith(("coupling", "recency")):
            parameter.uniform_(1, 2)  # At first they are too weak to show a mistake.
    return layer


def attention_by_hand(heads, x, null=1):
    group = [0, 0, 1, 1]
    q, k, v = rotated(heads.queries(x)), rotated(heads.keys(x))[:, group], heads.values(x)[:, group]
    heights = (q @ k.mT / heads.head_dim**0.5).exp().tril()
    weights = heights / (null + heights.sum(-1, keepdim=True))
    return heads.merge(weights @ v), (1 - weights.sum(-1)).mean(1)


def routing_by_hand(router, entries, null=1, coupled=True):
    """`entries` are pairs of a state and its leftover mass."""
    beta = router.coupling.exp().log1p().clamp(max=10) if coupled else 0
    mean, query = sum(mass for _, mass in entries) / len(entries), router.q_proj(entries[-1][0])
    total, mixed = null, 0
    for i, (y, mass) in enumerate(entries):
        score = (query * router.k_proj(y)).sum(-1) / query.shape[-1] ** 0.5
        score += router.recency * i / (len(entries) - 1) - beta * (mass - mean)
        height = score.clamp(-50, 50).exp()[..., None]
        total, mixed = total + height, mixed + height * y
    return mixed / total


class TestAttention(CausalContract):
    @pytest.fixture
    def layer(self):
        return shaken(Softmax1Attention(Heads(DIM, 4, num_kv_heads=2, bias=True)))


class TestStack(CausalContract):
    @pytest.fixture(params=[True, False], ids=["null", "ordinary"])
    def layer(self, request):
        return stack(2, null=request.param)


@pytest.mark.parametrize("scale", [1, 300])
def test_softmax1_is_a_gated_softmax(scale):
    scores = scale * torch.randn(20, 3)
    total, weights = scores.logsumexp(-1, keepdim=True), softmax1(scores)
    assert_close(weights, total.sigmoid() * scores.softmax(-1), atol=1e-6, rtol=0)
    assert_close(1 - weights.sum(-1, keepdim=True), (-total).sigmoid(), atol=1e-6, rtol=0)


@torch.enable_grad()
def test_a_hidden_row_gives_zeros_and_no_gradient():
    scores = torch.full((3,), -torch.inf, requires_grad=True)
    weights = softmax1(scores)
    assert not weights.any()
    assert not torch.autograd.grad(weights.sum(), scores)[0].any()


@pytest.mark.parametrize("head_dim", [6, 8])
def test_attention_and_its_leftover_equal_the_formula_across_calls_and_padding(head_dim):
    layer = shaken(Softmax1Attention(Heads(DIM, 4, num_kv_heads=2, head_dim=head_dim)))
    x, mask = inputs(2, 37), torch.rand(2, 37) < 0.7
    *first, state = layer.with_leftover(x[:, :20], mask=mask[:, :20])
    *second, state = layer.with_leftover(x[:, 20:], state, mask=mask[:, 20:])
    y, leftover = (torch.cat(pair, 1) for pair in zip(first, second, strict=True))
    assert_close(y, layer(x, mask=mask)[0])
    assert not leftover[~mask].any()
    for row, real in enumerate(mask):
        expected = attention_by_hand(layer.heads, x[None, row, real])
        assert_close((y[None, row, real], leftover[None, row, real]), expected, atol=1e-4, rtol=0)


def test_the_leftover_needs_no_matrix_of_weights():
    with LargestTensor() as seen:
        Softmax1Attention(Heads(DIM, 2)).with_leftover(torch.randn(1, 500, DIM))
    assert seen.largest < 500 * 500


@pytest.mark.parametrize(("dim", "rank", "size"), [(DIM, 64, 1), (DIM, 64, 30), (260, 65, 1)])
def test_routing_equals_the_formula_with_its_limits(dim, rank, size):
    router, history, leftover = (
        DepthRouter(dim).double(),
        size * inputs(9, 4, dim),
        torch.rand(9, 4),
    )
    router.recency.fill_(0.7)
    router.coupling.fill_(20)
    entries = list(zip(history.unbind(1), leftover.double().unbind(1), strict=True))
    assert router.q_proj.out_features == rank
    assert_close(router(history, leftover.double()), routing_by_hand(router, entries))


def test_only_an_excess_of_leftover_lowers_a_weight():
    router, history, leftover = DepthRouter(DIM).double(), inputs(9, 4), torch.rand(9, 4).double()
    weights = router.weights(history, leftover)
    assert_close(router.weights(history, leftover + 0.3), weights)
    leftover[:, 2] += 0.3
    assert (router.weights(history, leftover)[:, 2] < weights[:, 2]).all()


@pytest.mark.parametrize(("null", "coupled"), [(True, True), (True, False), (False, True)])
def test_the_stack_equals_the_formulas(null, coupled):
    layer, x = stack(3, null=null, coupled=coupled), inputs(2, 21)
    history, options = [(x, 0)], (int(null), null and coupled)
    for block in layer.blocks:
        h = history[-1][0]
        y, mass = attention_by_hand(block.attention.heads, block.norm(h), int(null))
        attended = [*history, (h + y, mass)]
        h = routing_by_hand(block.attention_router, attended, *options)
        h = routing_by_hand(block.mlp_router, [*attended, (h + block.mlp(h), mass)], *options)
        history.append((h, mass))
    assert_close(layer(x)[0], h, atol=1e-5, rtol=0)
    with torch.enable_grad():
        layer(x)[0].square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def continue_another_batch():
    layer = Softmax1Attention(Heads(8, 2))
    layer.with_leftover(torch.ones(2, 1, 8), layer(torch.ones(1, 3, 8))[1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: softmax1(torch.arange(3)), "must be floats"),
        (lambda: OasisStack(Heads(8, 2)), "must be a list"),
        (lambda: OasisStack([]), "one or more"),
        (lambda: OasisStack([Heads(8, 2), Heads(16, 2)]), "same dim"),
        (lambda: OasisStack([Heads(8, 2)], mlp_dim=0), "mlp_dim must be"),
        (lambda: DepthRouter(8)(torch.ones(5, 3, 8), torch.ones(5, 1)), "leftover"),
        (continue_another_batch, "2 rows, but the state has 1"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(FovealError, match=message):
        mistake()
