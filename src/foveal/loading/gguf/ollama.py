"""Finds a model's file in Ollama's store. Nothing there is ever written."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from foveal.errors import FovealError
from foveal.loading.names import suggestion

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # Of Ollama's Linux service.
_NAME = re.compile(r"((?:\w[\w.:-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_USUAL = ["registry.ollama.ai", "library"]  # The host and namespace that names leave out.
_LAYER = "application/vnd.ollama.image."


def manifest_path(name: str) -> Path:
    """`name` is [[host/]namespace/]model[:tag], as `ollama list` shows it."""
    if not (match := _NAME.fullmatch(name)):
        raise FovealError(f"{name!r} is not the name of an Ollama model; see ollama list")
    parts = match[1].split("/")
    parts = [*_USUAL[: 3 - len(parts)], *parts, match[2] or "latest"]
    paths = [store.joinpath("manifests", *parts) for store in _stores()]
    return next(filter(os.path.isfile, paths), paths[0])


def manifests() -> dict[str, Path]:
    """Every model's, by its name."""
    found: dict[str, Path] = {}
    for store in _stores():
        with suppress(OSError):  # The service's store may be closed to this user.
            for path in sorted(store.glob("manifests/*/*/*/*")):
                *parts, tag = path.parts[-4:]
                implied = next(n for n in (2, 1, 0) if parts[:n] == _USUAL[:n])
                found.setdefault(f"{'/'.join(parts[implied:])}:{tag}", path)
    return found


def _stores() -> list[Path]:
    own = os.environ.get("OLLAMA_MODELS")
    return [Path(own).absolute()] if own else [Path.home() / ".ollama/models", _SERVICE_STORE]


def blob_path(manifest: Path) -> Path:
    store = manifest.parents[4]
    try:
        layers = json.loads(manifest.read_bytes())["layers"]
        layers = [(x["mediaType"].removeprefix(_LAYER), str(x["digest"])) for x in layers]
    except FileNotFoundError:
        raise FovealError(
            f"Ollama's store, {store}, has no such model; see ollama list, and set OLLAMA_MODELS "
            f"if the store is elsewhere{suggestion('-'.join(manifest.parts[-2:]))}"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FovealError(f"Ollama's manifest {manifest} is damaged") from None
    if any(kind == "adapter" for kind, _ in layers):
        raise FovealError("it has an adapter, which Foveal does not apply")
    digests: list[str] = [digest for kind, digest in layers if kind == "model"]
    if len(digests) != 1:
        raise FovealError("Ollama does not keep it as one GGUF file")
    if not re.fullmatch("sha256:[0-9a-f]{64}", digests[0]):
        raise FovealError(f"Ollama's manifest {manifest} is damaged")
    return store / "blobs" / digests[0].replace(":", "-")
