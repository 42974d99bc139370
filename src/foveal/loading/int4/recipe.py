"""Chooses each matrix's format: the least expected KL within the bytes of llama.cpp's Q4_K_M."""

import re
from collections import defaultdict
from collections.abc import Sequence

from foveal.host.weights import block_size, packed_bytes
from foveal.loading.int4.matrices import Matrix

# The squared error of each format on normal weights, in percent of their variance. The kernels
# multiply these fastest; GGUF's other types would cost speed, or gain little for their bytes.
ERRORS = {"q4_k": 0.487, "q5_k": 0.119, "q6_k": 0.028, "q4_0": 0.654, "q5_0": 0.161, "int8": 0.003}

_NARROW_BITS, _WIDE_BITS = 4.5, 6.5625  # Of Q4_K and Q6_K.
_MOST_GATES, _INPUTS_PER_GATE = 64, 16
_VALUE_OR_DOWN = re.compile(
    r".*\.(v_proj|down_proj|w2|fc2|fc_out|dense_4h_to_h|mlp\.c_proj|shared_mlp\.output_linear)"
)


def choose_formats(matrices: Sequence[Matrix]) -> dict[str, str]:
    """The format of each family of matrices.

    All start in their narrowest format. Then, while bytes remain, one widens: that which saves the
    most KL for each byte.
    """
    sizes: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    sensitivity: dict[str, float] = defaultdict(float)
    for matrix in matrices:
        sensitivity[matrix.family] += matrix.sensitivity
        for format in _formats_for(matrix):
            sizes[matrix.family][format] += packed_bytes(format, matrix.shape)
    chosen = {family: next(iter(options)) for family, options in sizes.items()}
    spare = budget(matrices) - sum(sizes[family][format] for family, format in chosen.items())
    while True:
        steps = [
            (sensitivity[family] * (ERRORS[now] - ERRORS[wider]) / extra, extra, family, wider)
            for family, now in chosen.items()
            for wider, size in sizes[family].items()
            if 0 < (extra := size - sizes[family][now]) <= spare and sensitivity[family] > 0
        ]
        if not steps:
            return chosen
        _, extra, family, wider = max(steps)
        chosen[family] = wider
        spare -= extra


def budget(matrices: Sequence[Matrix]) -> int:
    """The bytes of Q4_K_M, had it no need of wider types for rows that 256 does not divide.

    It gives Q6_K to the head, and in about half of the layers to the value and down projections.
    """
    layers: dict[str, list[str]] = defaultdict(list)  # The families of each kind, in order.
    for family in dict.fromkeys(matrix.family for matrix in matrices):
        if _VALUE_OR_DOWN.fullmatch(family):
            layers[re.sub(r"\.\d+\.", ".", family)].append(family)
    wide = {x for kind in layers.values() for i, x in enumerate(kind) if _is_wide(i, len(kind))}
    total = 0
    for matrix in matrices:
        if matrix.shape[1] % block_size("q4_0")[0]:
            total += packed_bytes("int8", matrix.shape)
        else:
            bits = _WIDE_BITS if matrix.is_head or matrix.family in wide else _NARROW_BITS
            total += int(matrix.weight.numel() * bits) // 8
    return total


def _is_wide(layer: int, layers: int) -> bool:
    """The first and last eighths, and every third layer between."""
    eighth = layers // 8
    return layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2


def _formats_for(matrix: Matrix) -> list[str]:
    """From the narrowest."""
    outputs, inputs = matrix.shape
    # Such a matrix gives gates, as for a recurrent state's decay. It costs few bytes, and its
    # errors add up over more tokens than were measured.
    if outputs <= min(_MOST_GATES, inputs // _INPUTS_PER_GATE):
        return ["int8"]
    for formats in (["q4_k", "q5_k", "q6_k"], ["q4_0", "q5_0"]):
        if matrix.shape[1] % block_size(formats[0])[0] == 0:
            return [*formats, "int8"]
    return ["int8"]
