"""What clients are told of the model, and the names that it answers to."""

import time
from dataclasses import dataclass, field
from pathlib import PurePath

from foveal.loading import names
from foveal.server.errors import ApiError


@dataclass(frozen=True)
class ModelCard:
    name: str  # As the user gave it.
    weights: str
    max_tokens: int  # In one request.
    can_reason: bool
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def short_name(self) -> str:
        """Without the owner or the folder, and without a file's suffix."""
        return PurePath(self.name).name.removesuffix(".gguf") or self.name

    def check_name(self, name: str | None) -> None:
        """Takes any of its names in any case, with or without its tag, or with `:latest`."""
        own = {x.lower() for x in (self.name, self.short_name, names.short_name(self.name)) if x}
        own |= {tagged.rpartition(":")[0] for tagged in own if ":" in tagged}
        if name is not None and name.lower().removesuffix(":latest") not in own:
            short = "" if self.short_name == self.name else f", or {self.short_name} for short"
            message = f"this server has only the model {self.name}{short}"
            raise ApiError(404, message, "model", "model_not_found")
