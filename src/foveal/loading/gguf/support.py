"""Whether Foveal runs a file's architecture and tensor types. It needs no torch, so it is quick."""

from collections.abc import Sequence
from pathlib import Path

from foveal.errors import FovealError
from foveal.host.weights import FORMATS
from foveal.loading.gguf.architectures import ARCHITECTURES, Architecture
from foveal.loading.gguf.contents import Contents, read_contents
from foveal.loading.gguf.dialects import refuse_ollamas_dialect
from foveal.loading.gguf.header import StoredTensor

_FLOAT_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def read_supported(paths: Sequence[Path]) -> Contents:
    """As `read_contents`, but it also refuses an unknown architecture or tensor type."""
    contents = read_contents(paths)
    architecture_of(contents)
    for tensor in contents.tensors.values():
        if format_of(tensor) not in FORMATS:
            raise FovealError(
                f"the tensor {tensor.name!r} has the type {tensor.type.name}, which Foveal cannot "
                f"run; choose another quantisation, such as Q4_K_M"
            )
    return contents


def architecture_of(contents: Contents) -> tuple[str, Architecture]:
    general = contents.keys("general.")
    general.expect("type", "model")
    name = general.get("architecture", str)
    refuse_ollamas_dialect(name, contents)
    if name not in ARCHITECTURES:
        raise FovealError(
            f"the architecture {name!r} is not one that Foveal reads from GGUF "
            f"({', '.join(ARCHITECTURES)}); give the original transformers model"
        )
    architecture, keys = ARCHITECTURES[name], contents.keys(f"{name}.")
    variants = (x for key, x in architecture.variants.items() if keys.get(key, float, 0.0))
    return name, next(variants, architecture)


def format_of(tensor: StoredTensor) -> str:
    name: str = tensor.type.name
    return _FLOAT_FORMATS.get(name, name.lower())
