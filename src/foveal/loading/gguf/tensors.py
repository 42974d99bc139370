"""Matches a GGUF's tensors to those of a transformers model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from foveal.errors import FovealError
from foveal.loading.gguf.changes import Change, change_of
from foveal.loading.gguf.contents import Contents
from foveal.loading.gguf.places import COMMON, EXPERTS, FUSED
from foveal.loading.gguf.reading import Match, Part, Shape
from foveal.loading.gguf.rope import ROPE_TENSORS
from foveal.loading.gguf.support import architecture_of

_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.+)")
_STORED_NAME = re.compile(r"(blk\.(\d{1,9})\.)(.+?)(\.weight|\.bias|)")


@dataclass(frozen=True)
class _Need:
    """A `Match`, before the file is searched."""

    stored: dict[str, Shape]
    names: list[str]
    shape: Shape
    is_matrix: bool
    change: Change = field(default_factory=Change)
    axis: int = 0  # Of the rows. It is 1 in a stack of experts.


def match_tensors(contents: Contents, model: Any) -> tuple[list[list[Match]], dict[str, Shape]]:
    """Refuses a tensor that is missing, left over, or of the wrong shape.

    `model` may be on the meta device. Returns the matches for each module, and the shapes of the
    biases that the file leaves out, which are zero.
    """
    needs = list(_needs(contents, model))
    shapes = {name: x for group in needs for need in group for name, x in need.stored.items()}
    groups, zero_biases = [], {}
    for group in needs:
        name, stored = group[0].names[0], next(iter(group[0].stored))
        if name.endswith(".bias") and not _holder(contents, stored, shapes):
            zero_biases[name] = group[0].shape
            continue
        matches = []
        for need in group:
            parts = [_part(contents, x, shapes, need.axis) for x in need.stored]
            matches.append(Match(parts, need.names, need.shape, need.is_matrix, need.change))
        groups.append(matches)

    used = {part.tensor.name for group in groups for match in group for part in match.parts}
    left = [x for x in contents.tensors if x not in used and x not in ROPE_TENSORS]
    if unknown := [name for name in left if not _is_idle(name, model.config)]:
        more = f", and so are {len(unknown) - 1} more" if len(unknown) > 1 else ""
        kind = model.config.model_type
        raise FovealError(f"the tensor {unknown[0]!r} is unknown in a {kind}{more}")
    return groups, zero_biases


def _needs(contents: Contents, model: Any) -> Iterator[list[_Need]]:
    """A list for each tensor of the model, or for all of a layer's experts."""
    prefix, architecture = architecture_of(contents)
    keys, places = contents.keys(f"{prefix}."), {**COMMON, **architecture.tensors}
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        [(layer, inner)] = _NAME.findall(name)
        block = f"blk.{layer}." if layer else ""
        path, _, last = name.rpartition(".")
        module, shape = model.get_submodule(path), tuple(tensor.shape)
        if path.endswith(".experts"):
            if last == "down_proj":
                yield list(_expert_needs(module, path, block))
            continue
        place, ending = (inner, "") if inner in places else (inner.rpartition(".")[0], f".{last}")
        stems = [stems] if isinstance(stems := places[place], str) else stems
        is_matrix = last == "weight" and isinstance(module, nn.Linear | nn.Embedding)
        is_router = stems[0].startswith("ffn_gate_inp")
        change = change_of(inner, architecture, model.config, keys)
        rows, *others = change.stored_shape(shape)
        stored = {block + stem + ending: (rows // len(stems), *others) for stem in stems}
        yield [_Need(stored, [name], shape, is_matrix and not is_router, change)]


def _expert_needs(module: Any, path: str, block: str) -> Iterator[_Need]:
    count, *down = module.down_proj.shape
    hidden_size, intermediate_size = reversed(down) if module.is_transposed else down
    for part, stem in EXPERTS.items():
        matrix = (intermediate_size, hidden_size)[:: -1 if part == "down_proj" else 1]
        shapes = {"weight": matrix} | ({"bias": matrix[:1]} if module.has_bias else {})
        for last, shape in shapes.items():
            names = [f"{path}.{number}.{part}.{last}" for number in range(count)]
            stored = {f"{block}{stem}.{last}": (count, *shape)}
            yield _Need(stored, names, shape, last == "weight", axis=1)


def _holder(
    contents: Contents, name: str, shapes: dict[str, Shape]
) -> tuple[str, list[str]] | None:
    """The stored tensor that holds the one of this name, and the names of all that it holds."""
    if name in contents.tensors:
        return name, [name]
    if found := _STORED_NAME.fullmatch(name):
        block, _, stem, ending = found.groups()
        for fused, stems in FUSED.items():
            names = [block + x + ending for x in stems]
            is_stored = block + fused + ending in contents.tensors
            if stem in stems and is_stored and all(x in shapes for x in names):
                return block + fused + ending, names
    return None


def _part(contents: Contents, name: str, shapes: dict[str, Shape], axis: int) -> Part:
    holder, names = _holder(contents, name, shapes) or (name, [name])
    tensor, sizes = contents.tensor(holder), [shapes[x][axis] for x in names]
    shape = (*shapes[name][:axis], sum(sizes), *shapes[name][axis + 1 :])
    found, expected = ([size for size in x if size > 1] for x in (tensor.shape, shape))
    if ".ssm_norm." in name and len(found) == 2:  # Mamba-2's has a row for each group.
        found = [found[0] * found[1]]
    if found != expected:
        raise FovealError(
            f"the tensor {holder!r} is {list(tensor.shape)}, but the metadata makes it "
            f"{list(shape)}"
        )
    start = sum(sizes[: names.index(name)])
    return Part(tensor, shape, range(start, start + shapes[name][axis]), axis)


def _is_idle(name: str, config: Any) -> bool:
    """Whether its block only drafts tokens, or it makes keys in a layer that shares some."""
    if not (found := _STORED_NAME.fullmatch(name)):
        return False
    from_end = config.num_hidden_layers - int(found[2])
    shares_keys = from_end <= getattr(config, "num_kv_shared_layers", 0)
    return from_end <= 0 or (shares_keys and found[3] in ("attn_k", "attn_v", "attn_k_norm"))
