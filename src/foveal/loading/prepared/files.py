"""Writes and reads the three files of one prepared model. docs/caches.md has the format.

A folder may instead hold weights alone, for transformers' modules to take. It has no tokenizer.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from foveal.engine.sampling import GenerationSettings
from foveal.host.memory import check_available, trim_heap
from foveal.host.parallel import for_each
from foveal.host.tensorfile import DamagedFileError
from foveal.host.weights import Weight
from foveal.loading.limits import ModelSummary
from foveal.loading.prepared.manifest import Origin, read_manifest, write_manifest
from foveal.loading.prepared.model import PreparedModel
from foveal.loading.prepared.weights_file import file_size, map_weights, write_weights
from foveal.progress import BYTES, Step
from foveal.text.tokenizer import FastTokenizer, TokenizerSettings

_WEIGHTS, _TOKENIZER = "weights.bin", "tokenizer.json"
_PARSING_FACTOR = 32  # Parsing a tokenizer takes about this many times its size in memory.


def size_on_disk(model: PreparedModel) -> int:
    """In bytes, without the small manifest."""
    return file_size(model.weights) + len(model.tokenizer.definition.encode())


def write_model(folder: Path, model: PreparedModel, origin: Origin) -> None:
    definition = _quick_to_load(model.tokenizer.definition).encode()
    (folder / _TOKENIZER).write_bytes(definition)
    fields = {
        "summary": asdict(model.summary),
        "config": model.config,
        "tokenizer": asdict(model.tokenizer.settings),
        "tokenizer_checksum": xxhash.xxh3_128_hexdigest(definition),
        "generation": asdict(model.generation),
        "fingerprint_fields": model.fingerprint_fields,
        "tokenizer_warnings": model.tokenizer_warnings,
        "weight_warnings": model.weight_warnings,
    }
    write_folder(folder, model.weights, origin, fields)


def write_folder(
    folder: Path, weights: Mapping[str, Weight], origin: Origin, fields: dict[str, Any]
) -> None:
    """Writes the weights, and a manifest with `fields`.

    Syncs nothing: after a power cut, the checksums show what was lost.
    """
    with Step("Saving the weights", unit=BYTES) as step:
        layout = write_weights(folder / _WEIGHTS, weights, step.update)
    write_manifest(folder, origin, {**fields, "layout": layout})
    for file in folder.iterdir():
        file.chmod(0o400)  # A write to the weights would reach every running model.


def read_weights(folder: Path, origin: Origin) -> dict[str, Weight]:
    """The verified weights of either kind of folder. Raises `DamagedFileError` or `OSError`."""
    weights, checks = map_weights(folder / _WEIGHTS, _read_fields(folder, origin)["layout"])
    for_each(lambda check: check(), checks)
    return weights


def read_model(folder: Path, origin: Origin, verify_weights: bool = True) -> PreparedModel:
    """Verifies the three files against their checksums. Raises `DamagedFileError` or `OSError`."""
    fields = _read_fields(folder, origin)
    if "config" not in fields:
        raise FileNotFoundError(f"{folder} holds weights alone")
    weights, checks = map_weights(folder / _WEIGHTS, fields["layout"])
    tokenizers: list[FastTokenizer] = []

    def parse() -> None:
        tokenizers.append(_read_tokenizer(folder / _TOKENIZER, fields))

    # This thread parses the tokenizer while others check the weights.
    for_each(lambda task: task(), [parse, *checks] if verify_weights else [parse])
    generation: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in fields["generation"].items()
    }
    return PreparedModel(
        ModelSummary(**fields["summary"]),
        tokenizers[0],
        fields["config"],
        weights,
        GenerationSettings(**generation),
        fields["fingerprint_fields"],
        fields["tokenizer_warnings"],
        fields["weight_warnings"],
    )


def _read_fields(folder: Path, origin: Origin) -> dict[str, Any]:
    written_from, fields = read_manifest(folder)
    if written_from.folder_name != origin.folder_name:
        raise DamagedFileError(folder, "it holds another model")
    return fields


def _read_tokenizer(path: Path, fields: dict[str, Any]) -> FastTokenizer:
    definition = path.read_bytes()
    if xxhash.xxh3_128_hexdigest(definition) != fields["tokenizer_checksum"]:
        raise DamagedFileError(path, "it fails its checksum")
    check_available(_PARSING_FACTOR * len(definition))  # `tokenizers` would abort the process.
    tokenizer = FastTokenizer(definition.decode(), TokenizerSettings(**fields["tokenizer"]))
    trim_heap()  # Most of that memory is free again.
    return tokenizer


def _quick_to_load(definition: str) -> str:
    """Writes each BPE merge as one string, which `tokenizers` reads a third faster than a pair."""
    tokenizer = json.loads(definition)
    merges = [" ".join(pair) for pair in tokenizer["model"].get("merges", [])]
    # In that form a space separates the two tokens, and "#version" begins a comment.
    if not merges or any(merge.count(" ") > 1 or merge.startswith("#version") for merge in merges):
        return definition
    tokenizer["model"]["merges"] = merges
    return json.dumps(tokenizer, ensure_ascii=False)
