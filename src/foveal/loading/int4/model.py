"""Rounds a transformers model to int4: measures it, chooses formats, and rounds each matrix."""

from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from foveal.errors import FovealError
from foveal.hf.packed.install import install_weights
from foveal.host.memory import MappedFiles, allocate, allocate_pieces, trim_heap
from foveal.host.weights import Weight, packed_bytes
from foveal.loading.int4.blocks import round_to_blocks
from foveal.loading.int4.calibration import calibration_ids
from foveal.loading.int4.matrices import Matrix, find_matrices
from foveal.loading.int4.moments import InputMoments
from foveal.loading.int4.probes import measure
from foveal.loading.int4.recipe import choose_formats
from foveal.loading.limits import context_length_of
from foveal.ops.native import lib
from foveal.ops.packed import quantize
from foveal.progress import BYTES, Step


def round_to_int4(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Replaces the model's `targets`, and converts the other tensors to float32.

    `model` should be in its checkpoint's own type, so that its tensors map the file.
    """
    config = model.config.get_text_config(decoder=True)
    ids = calibration_ids(tokenizer, context_length_of(config))
    if ids.numel() == 0 or ids.max() >= config.vocab_size:
        raise FovealError("int4 measures the model on text, but its tokenizer does not fit it")
    # PyTorch's results depend on its thread count and the kernels' do not. So PyTorch gets one
    # thread, and the kernels, which do most of the work, run on Foveal's pool.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        lib.call_on_pool(threads, lambda: _round(model, _measure(model, ids)))
    finally:
        torch.set_num_threads(threads)


def _release(files: MappedFiles, matrix: Matrix) -> None:
    """Gives back the checkpoint's pages once they are read."""
    files.release(matrix.weight.data_ptr(), matrix.weight.nbytes)


def _measure(model: Any, ids: Tensor) -> list[list[Matrix]]:
    """Each module's matrices. Tied modules share one list, which must be installed in one call."""
    found = find_matrices(model)
    modules = list({matrices[0]: matrices for matrices in found.values()}.values())
    files = MappedFiles()
    for matrix in chain(*modules):
        matrix.check_values()
        _release(files, matrix)
    measure(model, found, ids, partial(_release, files))
    trim_heap()
    return modules


def _round(model: Any, waiting: list[list[Matrix]]) -> None:
    """Empties `waiting`, so that an original that no file backs is freed once it is replaced."""
    formats = choose_formats(list(chain(*waiting)))

    def size(matrix: Matrix) -> int:
        return packed_bytes(formats[matrix.family], matrix.shape)

    # Experts are left out, since installing copies a layer's into one tensor.
    places = allocate_pieces({x[0]: size(x[0]) for x in waiting if len(x) == 1})
    files = MappedFiles()
    with Step("Rounding the weights", sum(map(size, chain(*waiting))), BYTES) as step:
        while waiting:
            weights: dict[str, Weight] = {}
            for matrix in waiting.pop(0):
                out = places.pop(matrix) if matrix in places else allocate((size(matrix),), "uint8")
                rounded = _rounded(matrix, formats[matrix.family], out)
                weights |= dict.fromkeys(matrix.names, rounded)
                _release(files, matrix)
                step.advance(size(matrix))
            install_weights(model, weights, "int4")


def _rounded(matrix: Matrix, format: str, out: NDArray[np.uint8]) -> Weight:
    if format == "int8":
        quantize(matrix.values(), format, torch.from_numpy(out))
        return Weight(format, matrix.shape, out)
    moments = matrix.moments or InputMoments.uniform(matrix.shape[1])
    blocks = round_to_blocks(matrix.values(), format, moments)
    return Weight.from_blocks(format, matrix.shape, blocks, out)
