"""Random matrices in GGUF's layout, and their values according to the `gguf` package."""

import gguf
import numpy as np

from foveal.host.weights import FLOAT_FORMATS, FORMATS, ROUNDED_FORMATS, Weight

BLOCK_FORMATS = [name for name in FORMATS if name not in (*FLOAT_FORMATS, *ROUNDED_FORMATS)]
GGUF_FORMATS = [*BLOCK_FORMATS, *FLOAT_FORMATS]

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# Where a block's float16 scales are, if it does not begin with a single one.
_SCALES_AT = {"q2_k": (80, 82), "q3_k": (108,), "q6_k": (208,)}
_SCALES_AT |= dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), (0, 2))


def gguf_type(format):
    return gguf.GGMLQuantizationType[_TYPES.get(format, format.upper())]


def values_of(format, blocks):
    return gguf.quants.dequantize(blocks, gguf_type(format)).astype(np.float64)


def random_blocks(format, shape, scales=1.0, seed=0, fill=None):
    """uint8 [outputs, row bytes]. Every integer field is random, or has the byte `fill`.

    scales: broadcasts to [outputs, 1]; float scales are from half of it to all, of either sign
    """
    random = np.random.default_rng(seed)
    channels, size = gguf.GGML_QUANT_SIZES[gguf_type(format)]
    counts = shape[0], shape[1] // channels

    def floats():
        return scales * random.uniform(0.5, 1, counts) * random.choice([-1, 1], counts)

    if format in FLOAT_FORMATS:
        return gguf.quants.quantize(floats().astype(np.float32), gguf_type(format)).view(np.uint8)
    blocks = random.integers(0, 256, (*counts, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    if format == "mxfp4":
        blocks[..., 0] = (np.log2(np.abs(floats())).round() + 128).clip(0)
    else:
        for at in _SCALES_AT.get(format, (0,)):
            blocks[..., at : at + 2] = floats().astype(np.float16)[..., None].view(np.uint8)
    return blocks.reshape(shape[0], -1)


def random_weight(format, shape, deviation, seed=0):
    """A weight with about that standard deviation, and its values in float64."""
    scale = deviation / values_of(format, random_blocks(format, shape, seed=seed)).std()
    blocks = random_blocks(format, shape, scale, seed)
    return Weight.from_blocks(format, shape, blocks), values_of(format, blocks)
