"""What a session's user may set, apart from the model and the documents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from foveal.documents.document import check_text
from foveal.errors import FovealError
from foveal.settings import ReadMode
from foveal.text.checks import check_reasoning
from foveal.text.messages import Effort, Reasoning

if TYPE_CHECKING:
    from foveal.session.drafts import DraftChoice

MIN_PASSAGE_TOKENS = 64


@dataclass(frozen=True)
class Settings:
    """The arguments of `Session` of the same names."""

    system: str | None = None
    read: ReadMode = "auto"
    passage_tokens: int | None = None
    any_order: bool = False
    reasoning: bool | Effort | None = None
    reasoning_budget: int | None = None
    template_kwargs: dict[str, Any] | None = None
    draft: "DraftChoice" = "auto"
    exclude: str | Sequence[str] = ()
    pages: str | Sequence[str] | None = None
    encoding: str | None = None
    embedder: str | None = None

    def __post_init__(self) -> None:
        if self.system is not None:
            check_text("the system message", self.system)
        check_read(self.read)
        tokens = self.passage_tokens
        if tokens is not None and (type(tokens) is not int or tokens < MIN_PASSAGE_TOKENS):
            wanted = f"a whole number from {MIN_PASSAGE_TOKENS} up"
            raise FovealError(f"passage_tokens must be {wanted}, not {tokens!r}")
        check_reasoning(self.thinking)

    @property
    def thinking(self) -> Reasoning:
        if isinstance(self.reasoning, bool):
            return Reasoning(self.reasoning, None, self.reasoning_budget)
        return Reasoning(None, self.reasoning, self.reasoning_budget)

    @property
    def of_files(self) -> dict[str, Any]:
        """Those on which a `Corpus` depends."""
        return {name: getattr(self, name) for name in ("exclude", "pages", "encoding", "embedder")}


def check_read(read: object) -> None:
    if read not in get_args(ReadMode):
        raise FovealError(f"read is one of {', '.join(get_args(ReadMode))}, not {read!r}")
