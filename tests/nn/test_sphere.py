import copy

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from foveal.errors import FovealError
from foveal.nn.heads import Heads
from foveal.nn.sphere import SphereAttention, SphereEmbedding, sphere_points

from helpers.layers import DEVICES, DIM, inputs, shaken, work_of


def places(*shape):
    return normalize(torch.randn(*shape, 3, dtype=torch.float64), dim=-1)


def vectors(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def by_matrices(embedding, x, points):
    """One Householder matrix for each token, head and triple."""
    y, count = x.clone(), x.shape[-1] // 3
    for head in range(x.shape[1]):
        anchors = embedding.anchors[head * embedding.num_heads // x.shape[1]].double()
        for i in range(count):
            u = normalize(points - normalize(anchors[:, i], dim=0), dim=-1)
            matrices = torch.eye(3) - 2 * u[..., None] * u[..., None, :]
            triple = [i, i + count, i + 2 * count]
            y[:, head, :, triple] = (matrices @ x[:, head, :, triple, None])[..., 0]
    return y


@pytest.fixture
def layer():
    return shaken(SphereAttention(Heads(DIM, 4, num_kv_heads=2, head_dim=7, rope=None, bias=True)))


@pytest.mark.parametrize("shape", [(13,), (1, 13), (2, 13)])
@pytest.mark.parametrize(("heads", "width"), [(2, 3), (2, 12), (6, 8)])
def test_values_equal_householder_matrices(shape, heads, width):
    embedding, x, points = SphereEmbedding(2, width), vectors(2, heads, 13, width), places(*shape)
    assert_close(embedding(x, points), by_matrices(embedding, x, points))
    assert_close(embedding(x, 6371 * points), embedding(x, points))


def test_it_is_its_own_inverse_and_keeps_products_at_one_place():
    embedding, (q, k), points = SphereEmbedding(2, 12), vectors(2, 3, 2, 13, 12), places(13)
    assert_close(embedding(embedding(q, points), points), q)
    for other in (q, k):
        products = embedding(q, points) * embedding(other, points)
        assert_close(products.sum(-1), (q * other).sum(-1))


def test_a_point_goes_to_the_anchor_and_from_there_to_another_point():
    embedding, (p, r) = SphereEmbedding(1, 12), places(2, 13)
    at_anchors = embedding(r.repeat_interleave(4, -1)[None, None], r)
    assert_close(at_anchors[0, 0].float(), embedding.anchors.flatten().expand(13, 12))
    assert_close(embedding(at_anchors, p)[0, 0], p.repeat_interleave(4, -1))


@torch.enable_grad()
def test_a_point_on_its_anchor_keeps_norms_and_finite_gradients():
    embedding, x = SphereEmbedding(1, 3), torch.randn(1, 1, 3, 3)
    embedding.anchors[0, :, 0] = torch.tensor([0.0, 0.0, 1.0])
    points = torch.tensor([[0, 0, 1], [1e-6, 0, 1], [0, 0, 0]], requires_grad=True)
    y = embedding(x, points)
    assert_close(y.norm(dim=-1), x.norm(dim=-1))
    assert torch.autograd.grad(y.sum(), points)[0].isfinite().all()


def test_the_date_line_and_the_poles_have_no_seam():
    embedding, x = SphereEmbedding(2, 12), vectors(1, 2, 3, 12)
    latitude = torch.tensor([90.0, -90.0, 20.0]).double()
    one, other = torch.tensor([[0.0, 10.0, -180.0], [77.0, -140.0, 180.0]]).double()
    assert_close(*(embedding(x, sphere_points(latitude, east)) for east in (one, other)))


def test_angles_are_degrees_and_broadcast():
    grid = sphere_points(torch.tensor([[0], [30]]), torch.tensor([0, 90]))
    c = 0.75**0.5
    assert_close(grid, torch.tensor([[[1, 0, 0], [0, 1, 0]], [[c, 0, 0.5], [0, c, 0.5]]]))


def test_attention_equals_a_softmax_over_reflected_heads(layer):
    x, points, heads = inputs(2, 19), places(2, 19), layer.heads
    q, k = (by_matrices(layer.embedding, z, points) for z in (heads.queries(x), heads.keys(x)))
    weights = (q @ k[:, [0, 0, 1, 1]].mT / 7**0.5).softmax(-1)
    assert_close(layer(x, points), heads.merge(weights @ heads.values(x)[:, [0, 0, 1, 1]]))


def test_anchors_are_saved_and_not_trained(layer):
    x, points, other = inputs(1, 9), places(9), copy.deepcopy(layer)
    other.embedding = SphereEmbedding(2, 7).double()
    assert not list(other.embedding.parameters())
    assert not torch.allclose(other(x, points), layer(x, points))
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x, points), layer(x, points))


@torch.enable_grad()
def test_padding_is_as_if_absent(layer):
    x, points, mask = inputs(3, 19), places(3, 19), torch.rand(3, 19) < 0.6
    mask[2] = False
    x[~mask] = points[~mask] = torch.nan
    y = layer(x, points, mask=mask)
    assert not y[~mask].any()
    for row, real in enumerate(mask[:2]):
        assert_close(y[row, real], layer(x[None, row, real], points[row, real])[0])
    assert all(g.isfinite().all() for g in torch.autograd.grad(y.sum(), list(layer.parameters())))


@torch.enable_grad()
def test_gradients_reach_tokens_and_points(layer):
    leaves = inputs(2, 5).requires_grad_(), places(2, 5).requires_grad_()
    assert torch.autograd.gradcheck(layer, leaves, fast_mode=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_other_types_and_devices(layer, device, dtype, error):
    x, points = inputs(2, 19), places(19)
    expected = layer(x, points)
    y = layer.to(device, dtype)(x.to(device, dtype), points)
    assert y.dtype == dtype
    assert (y.cpu() - expected).norm() < error * expected.norm()


def test_the_embeddings_work_is_linear():
    embed = SphereEmbedding(2, 12)
    short, long = (work_of(lambda n=n: embed(vectors(1, 2, n, 12), places(n))) for n in (64, 256))
    assert long <= 4 * short


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: SphereEmbedding(2, 2), "head_dim must be"),
        (lambda: SphereEmbedding(2, 6)(vectors(1, 3, 5, 6), places(5)), "multiple of 2 heads"),
        (lambda: SphereEmbedding(2, 6)(vectors(1, 2, 5, 7), places(5)), "tokens, 6"),
        (lambda: SphereEmbedding(2, 6)(vectors(1, 2, 5, 6), vectors(5, 2)), "sphere_points"),
        (lambda: SphereAttention(Heads(12, 2)), "rope=None"),
        (lambda: sphere_points(torch.tensor(120.0), torch.tensor(0.0)), "-90 to 90"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(FovealError, match=message):
        mistake()
