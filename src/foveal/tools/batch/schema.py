"""The fields that a line of the jobs file may have. docs/batch.md describes them."""

import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from foveal.errors import FovealError
from foveal.settings import ReadMode

SOURCES = {"document", "documents", "text"}
_PATH = re.compile("[^\0\ud800-\udc7f\udd00-\udfff]+")  # The other surrogates stand for bytes.


class JobFields(BaseModel, strict=True, extra="forbid"):
    """Each description completes the error message "<field> must be ...".

    Unknown fields are refused, since a misspelt `document` would be left out of the prompt.
    """

    id: Annotated[str | int | None, Field(description="a string or a whole number")] = None
    question: Annotated[str, Field(description="a string")]
    document: Annotated[str | None, Field(description="a path")] = None
    documents: Annotated[list[Any] | None, Field(description="a list of paths")] = None
    text: Annotated[str | None, Field(description="a string")] = None
    system: Annotated[str | None, Field(description="a string")] = None
    max_new_tokens: Annotated[int | None, Field(description="a whole number")] = None
    temperature: Annotated[int | float | None, Field(description="a number")] = None
    seed: Annotated[int | None, Field(description="a whole number")] = None
    read: Annotated[ReadMode | None, Field(description="auto, whole, passages or parts")] = None
    pages: Annotated[str | list[str] | None, Field(description='a string such as "3-7"')] = None
    exclude: Annotated[str | list[str] | None, Field(description="a pattern or a list")] = None

    @property
    def paths(self) -> list[str]:
        return (self.documents or []) if self.document is None else [self.document]

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if len(self.model_fields_set & SOURCES) > 1:
            raise ValueError("give only one of document, documents and text")
        if not all(isinstance(path, str) and _PATH.fullmatch(path) for path in self.paths):
            raise ValueError("each document must be a path")
        return self


def parse_fields(data: dict[str, Any]) -> JobFields:
    """Raises a `FovealError` that names the first problem."""
    try:
        return JobFields.model_validate(data)
    except ValidationError as error:
        # A misspelt `question` is reported as an unknown field, and not as a missing one.
        problem = min(error.errors(), key=lambda each: each["type"] == "missing")
    name, known = "".join(map(str, problem["loc"][:1])), JobFields.model_fields
    match problem["type"]:
        case "missing":
            raise FovealError(f"the job has no {name}")
        case "value_error":
            raise FovealError(str(problem["ctx"]["error"]))
        case "string_unicode":
            raise FovealError("a field's name must be valid UTF-8")
        case "extra_forbidden":
            raise FovealError(
                f"{name!r} is not a field; the fields are {', '.join(known)}, "
                f"and --keep {name!r} copies it to the results"
            )
    raise FovealError(f"{name} must be {known[name].description}")
