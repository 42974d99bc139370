from collections.abc import Callable, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from foveal.errors import FovealError

View = tuple[int, int, int, int, int, int]

BLOCK: int
DENSE_BEFORE: int
WIDTH_UNIT: int
MAX_WIDTH: int

class Index:
    rounds_to_float16: bool
    def __init__(
        self,
        pages: int,
        codes: int,
        storage: int,
        batch: int,
        kv_heads: int,
        dim: int,
        width: int,
        /,
    ) -> None: ...

def record_bytes(width: int, /) -> int: ...
def available_kernels() -> list[str]: ...
def use_kernel(name: str, /) -> None: ...
def choose_kernel() -> None: ...
def kernel() -> str: ...
def borrow_threads(parallel_for: int, get_num_threads: int, /) -> None: ...
def start_trace() -> None: ...
def stop_trace() -> list[list[float]]: ...
def append(index: Index, length: int, keys: View, values: View, /) -> bool: ...
def attention(
    index: Index,
    length: int,
    mask: int,
    query: View,
    scale: float,
    threshold: float,
    out: View,
    exact: int,
    softcap: float,
    sinks: int,
    /,
) -> tuple[int, int, int]: ...
def search(
    index: Index, length: int, mask: int, query: View, min_score: float, hits: int, /
) -> None: ...

class RowsError(FovealError): ...

def read_at(file: int, offset: int, size: int, out: int, /) -> tuple[int, int]: ...

class RowFile:
    def __init__(self, file: int, name: str, /) -> None: ...

class Pager:
    def __init__(
        self, index: Index, blocks: int, pages: int, spill: RowFile, checksums: int, /
    ) -> None: ...
    @staticmethod
    def bytes(heads: int, blocks: int, pages: int, /) -> int: ...
    def map_block(
        self, block: int, file: RowFile, keys: int, values: int, head_stride: int, /
    ) -> None: ...
    def write_block(self, block: int, page: int, /) -> None: ...
    def read_block(self, block: int, page: int, /) -> None: ...
    def inherit(self, other: Pager, blocks: int, /) -> None: ...
    def forget_all(self) -> None: ...
    def traffic(self) -> tuple[int, int, int, int, int]: ...

def row_checksums(keys: int, values: int, count: int, row_bytes: int, out: int, /) -> None: ...
def request_forecast(index: Index, length: int, forecast: View, /) -> None: ...
def request_recent(index: Index, length: int, /) -> None: ...

class Format(Enum): ...  # type: ignore[misc]  # Its members are those of native/weights.h.

class Matrix:
    outputs: int
    inputs: int
    format: Format
    def __init__(
        self, data: int, bias: int, outputs: int, inputs: int, format: Format, spacing: int = 1
    ) -> None: ...

class Activation:
    def __init__(self, slope: float, cubic: float, limit: float, shift: float) -> None: ...

class Expert:
    def __init__(
        self, gate: Matrix, up: Matrix, down: Matrix, activation: Activation, /
    ) -> None: ...

def block_size(format: Format, /) -> tuple[int, int]: ...
def matrix_bytes(format: Format, outputs: int, inputs: int, /) -> int: ...
def pack(
    format: Format, rows: int, storage: int, outputs: int, inputs: int, strips: int, /
) -> None: ...
def repack(format: Format, rows: int, outputs: int, inputs: int, strips: int, /) -> None: ...
def unpack(matrix: Matrix, rows: int, count: int, out: int, /) -> None: ...
def linear(matrix: Matrix, input: int, count: int, out: int, /) -> None: ...
def add_experts(
    experts: list[Expert],
    input: int,
    count: int,
    chosen: int,
    weights: int,
    top_k: int,
    out: int,
    /,
) -> None: ...

class Mixture:
    def tokens(self) -> int: ...
    def demand(self) -> list[int]: ...
    def add(self, wave: list[tuple[int, int]], /) -> None: ...

def add_supplied_experts(
    shapes: list[Expert],
    supply: Callable[[Mixture], None],
    input: int,
    count: int,
    chosen: int,
    weights: int,
    top_k: int,
    out: int,
    /,
) -> None: ...
def read_experts(
    file: RowFile, spans: list[tuple[int, int]], size: int, threads: int, /
) -> None: ...

MAX_TAPS: int

class Norm:
    def __init__(self, weight: int, size: int, epsilon: float, gain_offset: float, /) -> None: ...

class SelfAttention:
    def __init__(
        self,
        *,
        projections: list[Matrix],
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        is_gated: bool,
        query_norm: Norm | None,
        key_norm: Norm | None,
        value_norm: Norm | None,
        query_gains: int,
        query_biases: int,
        rope: int | None,
        growth: float,
        growth_period: float,
        scale: float,
        window: int,
        first_tokens: int,
        softcap: float,
        sinks: int,
        source: int | None,
    ) -> None: ...

class Convolution:
    channels: int
    taps: int
    def __init__(self, weight: int, bias: int, channels: int, taps: int, /) -> None: ...

class Rule(Enum):
    convolution = 0
    delta = 1
    state_space = 2
    bare_delta = 3

class RecurrentState:
    def __init__(
        self,
        recent: int,
        matrices: int,
        journal: int,
        rows: int,
        recent_size: int,
        matrices_size: int,
        /,
    ) -> None: ...

class Recurrent:
    def __init__(
        self,
        rule: Rule,
        projections: list[Matrix],
        convolution: Convolution,
        *,
        num_heads: int = 0,
        num_groups: int = 0,
        key_dim: int = 0,
        value_dim: int = 0,
        log_rates: int = 0,
        step_biases: int = 0,
        skips: int = 0,
        norm: Norm | None = None,
        readers: int = 1,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        delay: int = 0,
        skipped: int = 0,
    ) -> None: ...
    def projected_size(self) -> int: ...
    def output_size(self) -> int: ...
    def replay(self, state: RecurrentState, start: int, tokens: int, threads: int, /) -> None: ...

class Recalling:
    def __init__(
        self,
        *,
        attention: SelfAttention,
        memory: Recurrent,
        input_norm: Norm | None,
        centre: int,
        gates: Matrix,
        slopes: int,
        gains: int,
        biases: int,
    ) -> None: ...

class Router:
    def __init__(
        self,
        matrix: Matrix,
        top_k: int,
        *,
        is_sigmoid: bool,
        renormalises: bool,
        scale: float,
        expert_scales: int,
        choice_biases: int,
        norm: Norm | None,
        logit_scale: float,
    ) -> None: ...

class FeedForward:
    def __init__(
        self,
        *,
        input_norm: Norm | None,
        experts: list[Expert],
        router: Router | None,
        supply: Callable[[Mixture], None] | None,
        output_norm: Norm | None,
    ) -> None: ...

class LayerInput:
    def __init__(
        self, *, gate: Matrix, output: Matrix, activation: Activation, norm: Norm
    ) -> None: ...

class Block:
    def __init__(
        self,
        *,
        input_norm: Norm | None,
        mixer: SelfAttention | Recurrent | Recalling,
        output: Matrix,
        mixer_output_norm: Norm | None,
        feed_forward: list[FeedForward],
        feed_forward_output_norm: Norm | None,
        residual_scale: float,
        layer_input: LayerInput | None,
        output_scale: int,
    ) -> None: ...

class Embedding:
    def __init__(self, table: Matrix, multiplier: float, /) -> None: ...

class LayerEmbedding:
    def __init__(
        self, *, table: Embedding | None, projection: Matrix, projection_scale: float, norm: Norm
    ) -> None: ...

class Head:
    def __init__(self, matrix: Matrix, divisor: float, softcap: float, /) -> None: ...

class Model:
    def __init__(
        self,
        *,
        embedding: Embedding | None,
        layer_embedding: LayerEmbedding | None,
        blocks: list[Block],
        final_norm: Norm,
        head: Head | None,
        has_output_stream: bool,
    ) -> None: ...

class Rope:
    def __init__(self, frequencies: int, pairs: int, attention_factor: float, /) -> None: ...

class Span:
    def __init__(
        self,
        caches: Sequence[Index | RecurrentState | tuple[Index, RecurrentState] | None],
        rows: int,
        start: int,
        tokens: int,
        outputs: int,
        ropes: list[Rope],
        positions: int,
        mask: int,
        /,
    ) -> None: ...
    def watch(self, begin: int, end: int, found: int, heads: int, /) -> None: ...

class ForwardPass:
    def __init__(
        self,
        model: Model,
        spans: list[Span],
        token_ids: list[int],
        threshold: float,
        is_observed: bool,
        out: NDArray[np.float32],
    ) -> None: ...
    def run(self, stop: int, threads: int, observed: int, /) -> tuple[int, int] | None: ...
    def set_caches(
        self,
        span: int,
        caches: Sequence[Index | RecurrentState | tuple[Index, RecurrentState] | None],
        /,
    ) -> None: ...
    def hidden(self) -> NDArray[np.float32]: ...
    def layer_inputs(self) -> NDArray[np.float32]: ...
    def counts(self) -> tuple[int, int, int]: ...

RANK_UNIT: int
MAX_RANK: int

def round_blocks(
    type: int,
    rows: int,
    storage: int,
    outputs: int,
    inputs: int,
    variances: int,
    factors: int,
    rank: int,
    blocks: int,
    /,
) -> None: ...
def call_on_pool(threads: int, function: Callable[[], object], /) -> object: ...
