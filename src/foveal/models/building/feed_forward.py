"""Builds an MLP, or a mixture of them."""

from foveal.host.native import lib
from foveal.host.weights import FLOAT_FORMATS, FORMATS, packed_bytes
from foveal.models.blueprint import Mlp, Router
from foveal.models.building.scope import Scope, check_multiple
from foveal.models.config import UnsupportedError

# float32 experts of gpt-oss have this in place of a gate and an up: their rows, in turn.
INTERLEAVED = "gate_up_rows"

_STRIP = 32  # Packed matrices hold this many outputs together.
_FLOAT_BYTES = 4

Matrices = tuple[lib.Matrix, lib.Matrix, lib.Matrix]


def build_feed_forward(layer: Scope, mlp: Mlp) -> lib.FeedForward:
    scope, router, supply = layer[mlp.name], mlp.router, None
    if router and scope.path in scope.suppliers:
        experts, supply = scope.suppliers[scope.path]
        if len(experts) != router.count:
            raise UnsupportedError(f"{scope.path} has other sizes than the config says")
    else:
        is_one = router is None or scope.has(f"{mlp.parts[-1]}.weight")
        scopes = [scope[str(n)] for n in range(router.count)] if router and not is_one else [scope]
        matrices = [_matrices(expert, mlp) for expert in scopes]
        _check_alike(scopes, matrices)
        activation = mlp.activation.describe()
        experts = [lib.Expert(*three, activation) for three in matrices]
    return lib.FeedForward(
        input_norm=layer.optional_norm(mlp.input_norm),
        experts=experts,
        router=_router(layer, router, len(experts)) if router else None,
        supply=supply,
        output_norm=layer.optional_norm(mlp.output_norm),
    )


def _matrices(scope: Scope, mlp: Mlp) -> Matrices:
    down = scope.matrix(mlp.parts[-1], scope.hidden_size, None)
    if scope.has(f"{INTERLEAVED}.weight"):
        return *_alternating(scope, down.inputs), down
    if len(mlp.parts) == 2:
        return *_halves(scope, mlp.parts[0], down.inputs), down
    gate, up = (scope.matrix(name, down.inputs, scope.hidden_size) for name in mlp.parts[:2])
    return gate, up, down


def _halves(scope: Scope, module: str, size: int) -> tuple[lib.Matrix, lib.Matrix]:
    shape = size, scope.hidden_size
    weight = scope.weight(f"{module}.weight", 2 * size, shape[1])
    if weight.format not in FLOAT_FORMATS:
        check_multiple(f"half the outputs of {scope.full(module)}", size, _STRIP)
    addresses = weight.address, weight.address + packed_bytes(weight.format, shape)
    gate, up = (lib.Matrix(at, 0, *shape, FORMATS[weight.format]) for at in addresses)
    return gate, up


def _alternating(scope: Scope, size: int) -> tuple[lib.Matrix, lib.Matrix]:
    shape = size, scope.hidden_size
    weight = scope.weight(f"{INTERLEAVED}.weight", 2 * size, shape[1])
    if weight.format != "float32":
        raise UnsupportedError(f"{scope.full(INTERLEAVED)} is {weight.format}, not float32")
    bias = scope.vector(f"{INTERLEAVED}.bias", 2 * size)
    gate, up = (
        lib.Matrix(weight.address + at * shape[1], bias + at, *shape, FORMATS["float32"], spacing=2)
        for at in (0, _FLOAT_BYTES)
    )
    return gate, up


def _check_alike(scopes: list[Scope], matrices: list[Matrices]) -> None:
    """The experts' inputs are rounded once for all, and their results share a buffer."""
    kinds = [f"{', '.join(x.format.name for x in own)} of {own[2].inputs}" for own in matrices]
    for scope, kind in zip(scopes, kinds, strict=True):
        if kind != kinds[0]:
            raise UnsupportedError(f"{scopes[0].path} is {kinds[0]}, but {scope.path} is {kind}")


def _router(layer: Scope, router: Router, count: int) -> lib.Router:
    if router.top_k > count:
        raise UnsupportedError(f"each token is to take {router.top_k} of only {count} experts")
    return lib.Router(
        layer.matrix(router.name, count, layer.hidden_size),
        router.top_k,
        is_sigmoid=router.is_sigmoid,
        renormalises=router.renormalises,
        scale=router.scale,
        expert_scales=layer.vector(router.expert_scales, count),
        choice_biases=layer.vector(router.choice_biases, count),
        norm=layer.norm_with(router.gains, None, 0.0) if router.gains else None,
        logit_scale=router.logit_scale,
    )
