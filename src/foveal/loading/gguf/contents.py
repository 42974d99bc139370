"""The metadata and tensor table of a model, which may be split over several files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.errors import FovealError
from foveal.loading.gguf.header import StoredTensor, read_header
from foveal.loading.gguf.metadata import Metadata


@dataclass(frozen=True)
class Contents:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def keys(self, prefix: str, defaults: Mapping[str, Any] | None = None) -> Metadata:
        missing = {prefix + key: value for key, value in (defaults or {}).items()}
        return Metadata(missing | self.metadata, prefix)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise FovealError(f"the tensor {name!r} is missing")
        return self.tensors[name]


def read_contents(paths: Sequence[Path]) -> Contents:
    """`paths` are a model's parts, in order. The first holds the metadata."""
    contents = Contents({}, {})
    totals = set()
    for number, path in enumerate(paths):
        header = read_header(path)
        split = Metadata(header.metadata, "split.")
        # Merging a split file leaves a count of 0.
        place = split.get("no", int, 0), split.get("count", int, 1) or 1
        if place != (number, len(paths)):
            raise FovealError(
                f"{path.name} is part {place[0] + 1} of {place[1]}, so its name must end in "
                f"-{place[0] + 1:05}-of-{place[1]:05}.gguf, with the other parts beside it"
            )
        if len(paths) > 1:
            totals.add(split.get("tensors.count", int))
        if number == 0:
            contents.metadata.update(header.metadata)
        for tensor in header.tensors:
            if contents.tensors.setdefault(tensor.name, tensor) is not tensor:
                raise FovealError(f"the tensor {tensor.name!r} is stored twice")
    if wrong := totals - {len(contents.tensors)}:
        raise FovealError(
            f"the parts hold {len(contents.tensors)} tensors, not {min(wrong)}; "
            f"they may come from different models"
        )
    return contents
