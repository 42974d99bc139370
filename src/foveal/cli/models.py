"""`foveal pull`, `list`, `rm` and `default`"""

import json
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foveal.cli import config, options
from foveal.cli.cache import clear_prefixes
from foveal.cli.console import note, print_table, printable
from foveal.errors import FovealError
from foveal.host.threads import set_threads
from foveal.loading.names import RECOMMENDED, full_name, short_name, suggestion
from foveal.progress import Step
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS, format_size

if TYPE_CHECKING:
    from foveal.loading.inventory import Installed, Inventory

_OWNERS = {"foveal": "Foveal", "shared": "shared", "ollama": "Ollama", "local": "local", None: "-"}
_KEPT = {
    "shared": "in the Hugging Face cache, which other programs may use; --shared removes that too",
    "ollama": "in Ollama's store; ollama rm removes that",
    "local": "of files that Foveal never removes",
}


def pull(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="Any name that --model takes; else the default."),
    ] = None,
    weights: options.Weights = DEFAULT_WEIGHTS,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Download or update a model, and prepare it to start quickly."""
    name = options.default_model() if model is None else full_name(model)
    set_threads(threads)
    with Step(f"Pulling {name}"):
        from foveal.loading.hub.update import update
        from foveal.loading.opened import open_model

        update(name)
        opened = open_model(name, weights)
        opened.load(DEFAULT_THRESHOLD)
        found = _inventory().find(name)
    if as_json:
        print(json.dumps(_row(found) if found else {"model": name, "prepared": []}))
    else:
        sizes = f": {format_size(found.bytes)}, prepared {_prepared(_row(found))}" if found else ""
        print(printable(f"{name} is ready{sizes.removesuffix(', prepared -')}"))


def show(
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Also the recommended models that are not here.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show the models on this machine, with their sizes. Also: ls."""
    inventory = _inventory()
    default = inventory.find(default_name := options.default_model())
    rows: list[dict[str, Any]] = [
        _row(x) | {"default": x is default} for x in inventory.models if x.is_language_model
    ]
    rows += [
        {
            "model": model.name,
            "short_name": model.short_name,
            "owner": None,
            "bytes": model.download_bytes,
            "prepared": [],
            "default": model.name == default_name,
        }
        for model in RECOMMENDED
        if everything and inventory.find(model.name) is None
    ]
    if as_json:
        print(json.dumps({"default": default_name, "models": rows}))
    elif rows:
        cells = [
            [
                printable(row["model"]) + " *" * row["default"],
                row["short_name"] or "",
                format_size(row["bytes"]),
                _OWNERS[row["owner"]],
                _prepared(row),
            ]
            for row in rows
        ]
        columns = ["model", "short name", "size", "files", "prepared"]
        print_table(f"The default (*) is {default_name}", columns, cells)
    else:
        print("No models yet. foveal pull gets the default, and foveal list --all shows others.")


def remove(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As listed, or short.")],
    shared: Annotated[
        bool,
        typer.Option(
            "--shared", help="Also remove Hugging Face files that another program downloaded."
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Remove a model's download, and all that Foveal made from it."""
    inventory = _inventory()
    for name in models:  # A mistake in any name removes nothing.
        if inventory.find(full_name(name)) is None:
            hint = suggestion(name) if full_name(name) == name else ""
            raise FovealError(f"{name} is not among the models of foveal list{hint}")
    rows = []
    for name in map(full_name, models):
        # Looked up again, since what a deletion frees depends on the ones before it.
        inventory = _inventory()
        if (model := inventory.find(name)) is not None:
            with Step(f"Removing {model.name}"):
                rows.append(row := _remove(model, inventory, shared))
            if not as_json:
                kept = f" Kept {format_size(model.bytes)} {_KEPT.get(model.owner or '')}."
                freed = f"Freed {format_size(row['freed_bytes'])} of {model.name}."
                print(printable(freed + kept * bool(row["kept_bytes"])))
    if as_json:
        print(json.dumps({"models": rows}))


def default(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="Any name that --model takes.")
    ] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to Foveal's choice.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show or set the default model."""
    if reset and model is not None:
        raise FovealError("give a model or --reset, not both")
    if reset or model is not None:
        config.save_model(None if model is None else _lasting_name(model))
        if os.environ.get(config.MODEL_VARIABLE):
            note(f"warning: saved, but {config.MODEL_VARIABLE} comes first while it is set")
    name, path = options.default_model(), str(config.config_path())
    print(json.dumps({"model": name, "file": path}) if as_json else printable(name))


def _lasting_name(name: str) -> str:
    """A name that means the same in any folder. Refuses a plain mistake, without the network."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils._validators import validate_repo_id

    from foveal.loading.gguf.source import GgufSource
    from foveal.loading.source import Source

    if os.path.exists(name := full_name(name)):  # noqa: PTH110 (never raises)
        return os.path.abspath(name)  # noqa: PTH100 (a link stays a link)
    gguf = GgufSource.of(name)
    if gguf and (gguf.kind == "hub" or gguf.state()):
        return name
    try:
        validate_repo_id(name)
        if not gguf and ("/" in name or Source.of(name).folder()):
            return name
    except HFValidationError:
        pass
    raise FovealError(
        f"{name} is neither a short name, OWNER/NAME on Hugging Face, nor a model on this "
        f"machine{suggestion(name)}"
    )


def _inventory() -> "Inventory":
    with Step("Looking for models"):
        from foveal.loading.inventory import Inventory

        try:
            return Inventory()
        except OSError as error:
            raise FovealError(f"cannot list the models: {error}") from error


def _remove(model: "Installed", inventory: "Inventory", shared: bool) -> dict[str, Any]:
    """What was prepared goes first: it is of no use without the download, but not the reverse."""
    from foveal.loading.prepared.folder import PreparedFolder

    # A prefix is stored under whichever name opened the model, perhaps from another folder.
    names = {entry.origin.name for entry in model.prepared if entry.origin}
    freed = sum(clear_prefixes(lambda name: name in names or inventory.find(name) is model))
    kept = model.bytes
    try:
        for entry in model.prepared:
            PreparedFolder().remove(entry.path)
            freed += entry.bytes
        if model.download is not None and (shared or model.owner == "foveal"):
            freed, kept = freed + model.download.delete(), 0
    except OSError as error:
        raise FovealError(f"cannot remove {model.name}: {error}") from error
    return {"model": model.name, "owner": model.owner, "freed_bytes": freed, "kept_bytes": kept}


def _row(model: "Installed") -> dict[str, Any]:
    return {
        "model": model.name,
        "short_name": short_name(model.name),
        "owner": model.owner,
        "bytes": model.bytes,
        "prepared": [
            {
                "weights": entry.origin.weights,
                "bytes": entry.bytes,
                "is_outdated": entry.origin.now().folder_name != entry.path.name,
            }
            for entry in model.prepared
            if entry.origin
        ],
    }


def _prepared(row: dict[str, Any]) -> str:
    forms = [
        f"{'outdated' if x['is_outdated'] else x['weights']} {format_size(x['bytes'])}"
        for x in row["prepared"]
    ]
    return ", ".join(forms) or "-"
