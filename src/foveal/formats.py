"""The formats of the files that users keep. Every later release must open each of these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    earlier: tuple[int, ...] = ()  # The versions that its reader takes as they are.


CACHE = Format("foveal-cache", 1)  # What `Cache.save` writes.
PREFIX = Format("foveal-prefix", 1)  # A segment in the prefix store.
FORECAST = Format("foveal-forecast", 1)  # What `Forecast.save` writes.
EXAMPLES = Format("foveal-examples", 1)  # What `ExampleMemory.save` writes.
EXITS = Format("foveal-exits", 1)  # What `EarlyExit.save` writes.
CONVERSION = Format("foveal-conversion", 2, (1,))  # What `foveal convert` adds to a model.
TRAINING = Format("foveal-training", 2, (1,))  # Its checkpoint.
DRAFTER = Format("foveal-drafter", 1)  # What `Drafter.save` writes.
DRAFTER_FILE = "drafter.safetensors"  # Its name, which tells a drafter's folder from a model's.
CONCEPT = Format("foveal-concept", 1)  # What `ConceptDetector.save` writes.
RESULTS = Format("foveal-results", 2)  # Each line that `foveal batch` writes.
CHAT = Format("foveal-chat", 1)  # What `foveal chat` saves.
CONFIG = Format("foveal-config", 1)  # What `foveal default` writes.
RECEIPT = Format("foveal-receipt", 1)  # Of a file that Foveal downloaded into the Hub's cache.

# Only a cache, which each release prepares again. Between releases, raise the version whenever the
# same source would be prepared differently.
PREPARED = Format("foveal-prepared", 3)
# The index of documents, a cache too. Raise the version whenever the same file would be read, split
# or embedded differently.
LIBRARY = Format("foveal-library", 1)

# A converted model's configuration has this field, which holds the recipe. It also keeps other
# models' caches from loading.
CONVERSION_MARK = "foveal_conversion"


def is_converted(config: object) -> bool:
    return hasattr(config, CONVERSION_MARK)
