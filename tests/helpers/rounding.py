"""The rival that int4 must beat."""

import copy

import gguf
import torch

from foveal.loading.int4.matrices import find_matrices


def plainly_rounded(model):
    """A copy with the same matrices in Q4_0, by the gguf package."""
    model, kind = copy.deepcopy(model), gguf.GGMLQuantizationType.Q4_0
    for matrix in {x for matrices in find_matrices(model).values() for x in matrices}:
        if matrix.shape[1] % 32 == 0:
            blocks = gguf.quantize(matrix.weight.contiguous().numpy(), kind)
            matrix.weight.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
    return model
