"""The blocks that every family is made of, as data. native/block.h says what they compute.

Strings name modules and tensors as transformers does, each within the part that holds it: a block's
within its layer, and a mixer's or an MLP's within its `name`. Defaults are Llama's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from foveal.models.activation import SILU, Activation
from foveal.models.config import ONE_ROPE

MLP_PARTS = ("gate_proj", "up_proj", "down_proj")
DELTA_EPSILON = 1e-6  # Of a `GroupedDelta`'s norm.


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # Multiplies q·k.
    window: int | None = None
    first_tokens: int = 0  # They stay in view beside the window.
    name: str = "self_attn"
    # Side by side they give the queries, keys and values, however they are fused.
    projections: Sequence[str] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    keys_are_values: bool = False  # From before their norm and RoPE.
    source: int | None = None  # The layer whose keys and values it reads, having none of its own.
    is_gated: bool = False  # Whether a gate follows each head's query.
    query_norm: str | None = None
    key_norm: str | None = None
    norms_span_heads: bool = False
    norms_values: bool = False  # With no gain.
    rope: str | None = ONE_ROPE
    # Queries grow by the factor 1 + growth * ln(1 + floor(position / growth_period)).
    growth: float = 0.0
    growth_period: int = 1
    softcap: float = 0.0
    sinks: str | None = None


@dataclass(frozen=True)
class ShortConvolution:
    """LFM2's gated convolution."""

    name: str


@dataclass(frozen=True)
class Heads:
    """The sizes of a recurrent mixer. The heads of a group share a query and a key."""

    name: str
    num_heads: int
    num_groups: int
    key_dim: int
    value_dim: int


class DeltaRule(Heads):
    """Gated DeltaNet."""


class StateSpace(Heads):
    """Mamba-2."""


@dataclass(frozen=True)
class GroupedDelta:
    """Gated DeltaNet on an attention's projections and norms. Each KV head has one state."""

    attention: Attention


@dataclass(frozen=True)
class Recalling:
    """A window, and a delta rule over the tokens that have left it. Each KV head has one state."""

    attention: Attention


Mixer = Attention | ShortConvolution | DeltaRule | StateSpace | GroupedDelta | Recalling


@dataclass(frozen=True)
class Router:
    """Its names are within the layer. Experts are scored by a softmax, or each by a sigmoid."""

    name: str
    count: int
    top_k: int
    is_sigmoid: bool = False
    renormalises: bool = True  # Whether the chosen scores are divided by their sum.
    scale: float = 1.0
    expert_scales: str | None = None
    choice_biases: str | None = None
    gains: str | None = None  # Of its own norm of the hidden states, if it has one.
    logit_scale: float = 1.0


@dataclass(frozen=True)
class Mlp:
    """With a router of several experts, those are the MLPs `name`.0, `name`.1 and so on."""

    name: str = "mlp"
    # The gate, up and down matrices. Two names mean that the first holds the gate above the up.
    parts: Sequence[str] = MLP_PARTS
    activation: Activation = SILU
    router: Router | None = None
    input_norm: str | None = "post_attention_layernorm"  # These two are within the layer.
    output_norm: str | None = None


@dataclass(frozen=True)
class LayerInput:
    """Adds the layer's own embedding of the token, gated by the hidden state."""

    gate: str
    output: str
    norm: str
    activation: Activation


@dataclass(frozen=True)
class Block:
    mixer: Mixer
    feed_forward: Sequence[Mlp]  # Their results are summed.
    input_norm: str | None = "input_layernorm"
    mixer_output_norm: str | None = None
    feed_forward_output_norm: str | None = None
    layer_input: LayerInput | None = None
    output_scale: str | None = None


@dataclass(frozen=True)
class LayerEmbedding:
    """Gives each block's `LayerInput` its `size` numbers. Its names are within the decoder."""

    size: int
    table: str
    projection: str
    norm: str


@dataclass(frozen=True)
class Blueprint:
    blocks: Sequence[Block]
    norm_epsilon: float
    gain_offset: float = 0.0  # Added to the weights of its norms.
    final_norm: str = "norm"
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # On what each mixer and feed-forward adds.
    logits_divisor: float = 1.0
    logits_softcap: float = 0.0
    layer_embedding: LayerEmbedding | None = None
    # Whether logits come from a second stream of hidden states, which sees past every window. Each
    # attention then has gains and biases for each stream's queries.
    has_output_stream: bool = False

    @property
    def is_mixture(self) -> bool:
        return any(mlp.router for block in self.blocks for mlp in block.feed_forward)
