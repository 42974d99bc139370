"""Rounds a transformers model to int4: measures it, chooses formats, and rounds each matrix."""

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
from foveal.loading import progress
from foveal.loading.int4.blocks import round_to_blocks
from foveal.loading.int4.calibration import calibration_ids
from foveal.loading.int4.matrices import Matrix, find_matrices
from foveal.loading.int4.moments import InputMoments
from foveal.loading.int4.probes import PASSES, measure
from foveal.loading.int4.recipe import choose_formats
from foveal.loading.limits import context_length_of
from foveal.ops.native import lib
from foveal.ops.packed import quantize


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


class _Step:
    """Reports a step's progress, and gives back the checkpoint's pages as they are read."""

    def __init__(self, name: str, total: int) -> None:
        self._name, self._total, self._done = name, total, 0
        self._files = MappedFiles()

    def release(self, matrix: Matrix) -> None:
        self._files.release(matrix.weight.data_ptr(), matrix.weight.nbytes)

    def advance(self, matrix: Matrix, size: int) -> None:
        self.release(matrix)
        self._done += size
        progress.report(self._name, min(self._done, self._total - 1), self._total)

    def finish(self) -> None:
        progress.report(self._name, self._total, self._total)


def _measure(model: Any, ids: Tensor) -> list[list[Matrix]]:
    """Each module's matrices. Tied modules share one list, which must be installed in one call."""
    found = find_matrices(model)
    modules = list({matrices[0]: matrices for matrices in found.values()}.values())
    step = _Step("Measuring", sum(matrix.weight.nbytes for matrix in chain(*modules)))
    for matrix in chain(*modules):
        matrix.check_values()
        step.release(matrix)
    measure(model, found, ids, lambda matrix: step.advance(matrix, matrix.weight.nbytes // PASSES))
    step.finish()
    trim_heap()
    return modules


def _round(model: Any, waiting: list[list[Matrix]]) -> None:
    """Empties `waiting`, so that an original that no file backs is freed once it is replaced."""
    formats = choose_formats(list(chain(*waiting)))

    def size(matrix: Matrix) -> int:
        return packed_bytes(formats[matrix.family], matrix.shape)

    # Experts are left out, since installing copies a layer's into one tensor.
    places = allocate_pieces({x[0]: size(x[0]) for x in waiting if len(x) == 1})
    step = _Step("Rounding", sum(map(size, chain(*waiting))))
    while waiting:
        weights: dict[str, Weight] = {}
        for matrix in waiting.pop(0):
            out = places.pop(matrix) if matrix in places else allocate((size(matrix),), "uint8")
            weights |= dict.fromkeys(matrix.names, _rounded(matrix, formats[matrix.family], out))
            step.advance(matrix, size(matrix))
        install_weights(model, weights, "int4")
    step.finish()


def _rounded(matrix: Matrix, format: str, out: NDArray[np.uint8]) -> Weight:
    if format == "int8":
        quantize(matrix.values(), format, torch.from_numpy(out))
        return Weight(format, matrix.shape, out)
    moments = matrix.moments or InputMoments.uniform(matrix.shape[1])
    blocks = round_to_blocks(matrix.values(), format, moments)
    return Weight.from_blocks(format, matrix.shape, blocks, out)
