"""A GGUF's metadata, by type. It notes which keys are read, so that the others can be refused."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np

from foveal.errors import FovealError

T = TypeVar("T", bool, int, float, str)

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Metadata:
    """The keys under one prefix. A method without a default raises if its key is missing."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self._prefix = prefix
        self._values = {
            k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)
        }
        self._unread = dict.fromkeys(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """An array with one value for each layer counts as that value, if all are equal."""
        value = self._take(key, default)
        if isinstance(value, np.ndarray) and len(value) and (value == value[0]).all():
            value = value[0].item()
        if kind is float and type(value) in (int, float) and math.isfinite(value):
            # The shortest decimal of this float32, so that 1e-5 is again what the checkpoint had.
            value = float(str(np.float32(value))) if abs(value) < 1e38 else None
        elif kind is float:
            value = None
        if type(value) is not kind:
            raise self.refusal(key, f"must be {_KINDS[kind]}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if not 0 < (value := self.get(key, int, default)) < 2**31:
            raise self.refusal(key, f"cannot be {value:,}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        if (value := self.get(key, float, default)) <= 0:
            raise self.refusal(key, f"cannot be {value}")
        return value

    def strings(self, key: str) -> list[str]:
        if not isinstance(value := self._take(key, None), list):
            raise self.refusal(key, "must be a list of texts")
        return value

    def numbers(self, key: str, count: int | None = None) -> list[Any]:
        if not isinstance(value := self._take(key, None), np.ndarray):
            raise self.refusal(key, "must be a list of numbers")
        if count not in (None, len(value)):
            raise self.refusal(key, f"holds {len(value):,} numbers, not {count:,}")
        return list(value.tolist())

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), np.ndarray)

    def per_layer(self, key: str, count: int, default: int | None = None) -> list[int]:
        """Sizes or flags, which the file gives for each layer or once for all."""
        values = self.numbers(key, count) if self.is_list(key) else [self.get(key, int, default)]
        if not all(isinstance(x, int) and 0 <= x < 2**31 for x in values):
            raise self.refusal(key, "must hold whole numbers that are not negative")
        return [int(x) for x in values] * (count // len(values))

    def keys_under(self, prefix: str) -> list[str]:
        return [key for key in self._values if key.startswith(prefix)]

    def expect(self, key: str, value: T) -> None:
        """Refuses the key unless it is missing or has the one value that Foveal implements."""
        if (found := self.get(key, type(value), value)) != value:
            raise self.refusal(key, f"is {found!r}, but Foveal can run only {value!r}")

    def refuse_unread(self, *harmless: str) -> None:
        """`harmless` are glob patterns of the keys that change no result."""
        for key in self._unread:
            if not any(fnmatchcase(key, pattern) for pattern in harmless):
                raise self.refusal(key, "is unknown to Foveal, and may change the model's results")

    def refusal(self, key: str, reason: str) -> FovealError:
        return FovealError(f"the key {self._prefix + key!r} {reason}")

    def _take(self, key: str, default: Any) -> Any:
        self._unread.pop(key, None)
        if (value := self._values.get(key, default)) is None:
            raise self.refusal(key, "is missing")
        return value
