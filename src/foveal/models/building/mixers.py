"""Builds each kind of mixer, and says what kind of cache it needs."""

from collections.abc import Sequence
from typing import NamedTuple

from foveal.cache.index import IndexSpec
from foveal.cache.layer import LayerSpec, SharedSpec
from foveal.cache.paired import PairedSpec
from foveal.cache.recurrent import RecurrentSpec
from foveal.cache.window import WindowSpec
from foveal.host.native import lib
from foveal.models.blueprint import (
    DELTA_EPSILON,
    Attention,
    Block,
    DeltaRule,
    GroupedDelta,
    Heads,
    Recalling,
    ShortConvolution,
)
from foveal.models.building.scope import NORM_LANES, Scope, check_multiple
from foveal.models.config import UnsupportedError


class BuiltMixer(NamedTuple):
    mixer: lib.SelfAttention | lib.Recurrent | lib.Recalling
    output: lib.Matrix
    cache: LayerSpec


def build_mixer(layer: Scope, block: Block, ropes: Sequence[str]) -> BuiltMixer:
    """`ropes` names the sets of frequencies, in the order that spans will give them."""
    mixer = block.mixer
    if isinstance(mixer, Recalling):
        return _recalling(layer, block.input_norm, mixer.attention, ropes)
    if isinstance(mixer, GroupedDelta):
        return _grouped_delta(layer[mixer.attention.name], mixer.attention)
    scope = layer[mixer.name]
    if isinstance(mixer, Attention):
        return _attention(scope, mixer, ropes)
    if isinstance(mixer, ShortConvolution):
        size = scope.hidden_size
        convolution = _convolution(scope, "conv", size)
        projections = [scope.matrix("in_proj", 3 * size, size)]
        native = lib.Recurrent(lib.Rule.convolution, projections, convolution)
        return _with_state(scope, native, convolution, None)
    return _recurrent(scope, mixer)


def _attention(scope: Scope, mixer: Attention, ropes: Sequence[str]) -> BuiltMixer:
    heads, kv_heads, dim = mixer.num_heads, mixer.num_kv_heads, mixer.head_dim
    if heads % kv_heads:
        raise UnsupportedError(f"{heads} heads do not divide among {kv_heads} KV heads")
    check_multiple("head_dim", dim, lib.WIDTH_UNIT if mixer.is_gated else NORM_LANES)
    if dim > lib.MAX_WIDTH:
        raise UnsupportedError(f"head_dim is {dim}, which is more than {lib.MAX_WIDTH}")
    if mixer.rope is not None and mixer.rope not in ropes:
        raise UnsupportedError(f"the config has no RoPE frequencies for {scope.path}")

    has_keys = mixer.source is None
    sizes = [heads * dim * (2 if mixer.is_gated else 1)]
    sizes += [kv_heads * dim] * (0 if not has_keys else 1 if mixer.keys_are_values else 2)
    if len(mixer.projections) == 1:
        sizes = [sum(sizes)]
    spanned = (heads, kv_heads) if mixer.norms_span_heads else (1, 1)
    has_two_streams = scope.blueprint.has_output_stream
    native = lib.SelfAttention(
        projections=[
            scope.matrix(name, size, scope.hidden_size)
            for name, size in zip(mixer.projections[: len(sizes)], sizes, strict=True)
        ],
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=dim,
        is_gated=mixer.is_gated,
        query_norm=scope.optional_norm(mixer.query_norm, spanned[0] * dim),
        key_norm=scope.optional_norm(mixer.key_norm if has_keys else None, spanned[1] * dim),
        value_norm=scope.norm_with(None, dim, 1.0) if mixer.norms_values else None,
        query_gains=scope.vector("query_gains" if has_two_streams else None, 2 * heads * dim),
        query_biases=scope.vector("query_biases" if has_two_streams else None, 2 * heads * dim),
        rope=None if mixer.rope is None else ropes.index(mixer.rope),
        growth=mixer.growth,
        growth_period=mixer.growth_period,
        scale=mixer.scale,
        window=mixer.window or 0,
        first_tokens=mixer.first_tokens,
        softcap=mixer.softcap,
        sinks=scope.vector(mixer.sinks, heads),
        source=mixer.source,
    )
    cache: LayerSpec = IndexSpec(kv_heads, dim)
    if mixer.source is not None:
        cache = SharedSpec(mixer.source)
    elif mixer.window and not has_two_streams:
        cache = WindowSpec(kv_heads, dim, mixer.window, first_tokens=mixer.first_tokens)
    return BuiltMixer(native, scope.matrix(mixer.output, scope.hidden_size, heads * dim), cache)


def _recurrent(scope: Scope, mixer: Heads) -> BuiltMixer:
    heads, key_dim, value_dim = mixer.num_heads, mixer.key_dim, mixer.value_dim
    check_multiple(f"the number of heads in {scope.path}", heads, mixer.num_groups)
    for size in (key_dim, value_dim):
        check_multiple(f"the size of a head in {scope.path}", size, lib.WIDTH_UNIT)
    values = heads * value_dim
    channels = 2 * mixer.num_groups * key_dim + values
    if is_delta := isinstance(mixer, DeltaRule):
        sizes = {
            "in_proj_z": values,
            "in_proj_qkv": channels,
            "in_proj_a": heads,
            "in_proj_b": heads,
        }
    else:
        sizes = {"in_proj": values + channels + heads}
    convolution = _convolution(scope, "conv1d", channels)
    native = lib.Recurrent(
        lib.Rule.delta if is_delta else lib.Rule.state_space,
        [scope.matrix(name, size, scope.hidden_size) for name, size in sizes.items()],
        convolution,
        num_heads=heads,
        num_groups=mixer.num_groups,
        key_dim=key_dim,
        value_dim=value_dim,
        log_rates=scope.vector("A_log", heads),
        step_biases=scope.vector("dt_bias", heads),
        skips=scope.vector(None if is_delta else "D", heads),
        norm=scope.norm_with("norm.weight", value_dim if is_delta else values, 0.0),
    )
    matrices = (heads, key_dim, value_dim) if is_delta else (heads, value_dim, key_dim)
    return _with_state(scope, native, convolution, matrices)


def _grouped_delta(scope: Scope, mixer: Attention) -> BuiltMixer:
    kv_heads, dim = mixer.num_kv_heads, mixer.head_dim
    queries, keys = mixer.num_heads * dim, kv_heads * dim
    names = "gate_proj", *mixer.projections, "gates"
    sizes = zip(names, (queries, queries, keys, keys, 2 * kv_heads), strict=True)
    state = _kv_head_states(
        scope,
        mixer,
        lib.Rule.delta,
        [scope.matrix(name, size, scope.hidden_size) for name, size in sizes],
        query_norm=scope.optional_norm(mixer.query_norm, dim),
        key_norm=scope.optional_norm(mixer.key_norm, dim),
        # The rule divides its queries by the root of `dim`, which this makes up for.
        norm=lib.Norm(scope.vector("norm.weight", dim), dim, DELTA_EPSILON / dim, 0.0),
    )
    return BuiltMixer(state.mixer, scope.matrix(mixer.output, scope.hidden_size, queries), state)


def _recalling(
    layer: Scope, input_norm: str | None, mixer: Attention, ropes: Sequence[str]
) -> BuiltMixer:
    scope, heads, size = layer[mixer.name], mixer.num_heads, layer.hidden_size
    attention, output, window = _attention(scope, mixer, ropes)
    assert isinstance(attention, lib.SelfAttention)
    assert isinstance(window, WindowSpec)
    state = _kv_head_states(scope, mixer, lib.Rule.bare_delta, [])
    native = lib.Recalling(
        attention=attention,
        memory=state.mixer,
        input_norm=layer.optional_norm(input_norm),
        centre=scope.vector("gates.centre", size),
        gates=scope.matrix("gates", 2 * mixer.num_kv_heads + heads, size),
        slopes=scope.vector("slopes", heads),
        gains=scope.vector("recall_gains", heads),
        biases=scope.vector("recall_biases", heads * mixer.head_dim),
    )
    return BuiltMixer(native, output, PairedSpec(window, state))


def _kv_head_states(
    scope: Scope,
    mixer: Attention,
    rule: lib.Rule,
    projections: list[lib.Matrix],
    query_norm: lib.Norm | None = None,
    key_norm: lib.Norm | None = None,
    norm: lib.Norm | None = None,
) -> RecurrentSpec:
    """A delta rule in the shape of an attention. A token enters it on leaving any window."""
    kv_heads, dim, delay = mixer.num_kv_heads, mixer.head_dim, mixer.window or 0
    check_multiple(f"the number of heads in {scope.path}", mixer.num_heads, kv_heads)
    check_multiple(f"the size of a head in {scope.path}", dim, lib.WIDTH_UNIT)
    convolution = _convolution(scope, "conv", (mixer.num_heads + 2 * kv_heads) * dim)
    native = lib.Recurrent(
        rule,
        projections,
        convolution,
        num_heads=kv_heads,
        num_groups=kv_heads,
        key_dim=dim,
        value_dim=dim,
        norm=norm,
        readers=mixer.num_heads // kv_heads,
        query_norm=query_norm,
        key_norm=key_norm,
        delay=delay,
        skipped=mixer.first_tokens,
    )
    recent, delayed = (convolution.channels, convolution.taps), (kv_heads, delay, 2 * dim + 2)
    matrices = kv_heads, dim, dim
    return RecurrentSpec(recent, matrices, native, scope.weights, delayed if delay else None)


def _convolution(scope: Scope, module: str, channels: int) -> lib.Convolution:
    check_multiple(f"the size of {scope.full(module)}", channels, lib.WIDTH_UNIT)
    weight = scope.weight(f"{module}.weight", channels, 1, None)
    if (taps := weight.shape[2]) > lib.MAX_TAPS:
        raise UnsupportedError(f"{scope.full(module)} has {taps} taps, more than {lib.MAX_TAPS}")
    return lib.Convolution(weight.address, scope.bias(module, channels), channels, taps)


def _with_state(
    scope: Scope,
    native: lib.Recurrent,
    convolution: lib.Convolution,
    matrices: tuple[int, int, int] | None,
) -> BuiltMixer:
    recent = convolution.channels, convolution.taps
    output = scope.matrix("out_proj", scope.hidden_size, native.output_size())
    return BuiltMixer(native, output, RecurrentSpec(recent, matrices, native, scope.weights))
