"""What the engine needs of a model's cache."""

from typing import Any, Protocol

from numpy.typing import NDArray

from foveal.host.tensorfile import TensorFile

RECENT_SNAPSHOTS = 3  # Kept besides the first. Each holds every window and state once more.


class ModelCache(Protocol):
    """The state of all of a model's layers, for one sequence of tokens."""

    # True if a layer drops its past, as sliding windows and recurrent states do. The cache can
    # then go back only to a snapshot, or into a tentative span.
    forgets: bool

    def __len__(self) -> int:
        """The tokens that it holds."""

    def snapshot(self) -> None:
        """Makes the present length reachable. Only the first and the latest few are kept."""

    def reachable(self, length: int) -> int:
        """The longest length, up to this one, that `truncate` takes. It may be 0."""

    def truncate(self, length: int) -> None:
        """Goes back to a reachable length, and mends what an interrupted call has left."""

    def export(self, start: int, stop: int) -> dict[str, NDArray[Any]]:
        """What takes a cache of `start` tokens to `stop`, named as in docs/caches.md.

        If the cache forgets, `stop` must be its length.
        """

    def reserve(self, length: int, spare: int) -> None:
        """Announces that it will hold `length` tokens, and perhaps `spare` more."""

    def restore(self, file: TensorFile, stop: int) -> None:
        """Adds what `export` gave from the present length to `stop`.

        If it raises, the caller must `truncate`.
        """
