"""What a user sets once: the default model."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from platformdirs import user_config_path

from foveal.errors import FovealError
from foveal.formats import CONFIG

MODEL_VARIABLE = "FOVEAL_MODEL"


def config_path() -> Path:
    folder = os.environ.get("FOVEAL_CONFIG_DIR") or user_config_path("foveal", False)
    return Path(os.path.expanduser(folder), "config.json")  # noqa: PTH111 (never raises)


def chosen_model() -> str | None:
    """From the environment, or else from the file."""
    return os.environ.get(MODEL_VARIABLE) or _read().get("model")


def save_model(name: str | None) -> None:
    """Keeps the file's other fields, and replaces a damaged file, but not another program's."""
    try:
        fields = _read()
    except _DamagedError:
        fields = {}
    fields |= {"format": CONFIG.name, "version": CONFIG.version, "model": name}
    path = Path(os.path.realpath(config_path()))  # It may be a link into the user's dotfiles.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps(fields, indent=2) + "\n", "ascii")
            draft.replace(path)
    except OSError as error:
        raise FovealError(f"cannot write {path}: {error.strerror}") from error


class _DamagedError(FovealError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{config_path()} {cause}; mend it, or run foveal default --reset")


def _read() -> dict[str, Any]:
    path = config_path()
    try:
        fields = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise FovealError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise _DamagedError(f"is not JSON ({error})") from None
    if not isinstance(fields, dict) or fields.get("format") != CONFIG.name:
        if isinstance(fields, dict) and fields.keys() - {"version", "model"}:
            raise FovealError(f"{path} is another program's; move it, or set FOVEAL_CONFIG_DIR")
        raise _DamagedError("is not Foveal's configuration")
    if not isinstance(version := fields.get("version"), int):
        raise _DamagedError('needs a whole number as its "version"')
    if version > CONFIG.version:
        raise FovealError(f"{path} is from a later release of Foveal; upgrade, or give --model")
    if not isinstance(fields.get("model"), str | None):
        raise _DamagedError('has a "model" that is not a name')
    return fields
