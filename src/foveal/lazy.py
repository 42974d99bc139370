"""Public names that are imported on first use."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any


def fetch(package: str, homes: Mapping[str, str], name: str) -> Any:
    """For a package's `__getattr__`. `homes` gives each name's module."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    value = getattr(import_module(homes[name]), name)
    setattr(sys.modules[package], name, value)
    return value
