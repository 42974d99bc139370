"""What a caller asks of the engine, and what it gets back."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from foveal.engine.drafts import ProposerFactory
from foveal.engine.sampling import SamplingParams
from foveal.engine.store.clients import OWNER
from foveal.engine.tally import Tally
from foveal.text.messages import CallPiece
from foveal.text.reply_format import ReplyFormat

# The first two end a whole answer.
FinishReason = Literal["stop", "tool_calls", "length", "repetition"]


class Holder:
    """Stands for a conversation. While it lives, no other takes over its last cache."""


@dataclass(frozen=True)
class Request:
    """Each prompt gets `choices` answers, one after another."""

    prompts: Sequence[Sequence[int]]  # Each has from 1 to `Engine.capacity` tokens.
    sampling: SamplingParams = field(default_factory=SamplingParams)
    # With None, an answer also ends if it falls into a loop. With 0, the prompts are only cached.
    max_new_tokens: int | None = None
    token_cap: int = sys.maxsize  # Cuts each answer as a full window does; loops still end one.
    choices: int = 1
    stop_strings: Sequence[str] = ()
    logprobs: int | None = None  # How many of the likeliest tokens to report with each.
    continues: bool = False  # Whether the text runs on from the prompt's, and is no new message.
    client: str = OWNER  # Whose caches it may reuse.
    # Where later prompts are likely to part from these. By default it is the last whole chunk.
    branch_point: int | None = None
    boundaries: Sequence[int] = ()  # Earlier lengths at which some may part, as documents end.
    holder: Holder | None = None
    is_stored: bool = True  # False keeps a prompt that will not come again out of the prefix store.
    proposer: ProposerFactory | None = None
    reply_format: ReplyFormat | None = None  # Without one, an answer is only text.
    watched: range | None = None  # The positions for `Usage.tally`, if there is one prompt.


@dataclass(frozen=True)
class Scored:
    offset: int  # Of the token's text, in characters.
    logprobs: list[tuple[int, float]]  # The token's own, and then the likeliest tokens'.


@dataclass(slots=True)  # Not frozen, which would slow every step.
class Delta:
    """The next piece of an answer. It has at most one of `text`, `reasoning` and `call`."""

    choice: int  # Counted through all of the request's prompts.
    text: str
    tokens: list[int] = field(default_factory=list)  # Those chosen since the last delta.
    scored: list[Scored] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    call: CallPiece | None = None
    stop_string: str | None = None  # The one that has ended the answer.


@dataclass
class Usage:
    """A request's totals so far."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # Of the prompts', those that did not pass through the model.
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # Of the completion's.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    first_token_time: float = 0.0  # By `time.perf_counter`.
    last_token_time: float = 0.0
    tally: Tally | None = None  # Where the answer has looked, if it is watched.


@dataclass(eq=False)
class RequestHandle:
    """The caller's end of a submitted request. Its functions are called inside `Engine.step`."""

    on_delta: Callable[[Delta], None]
    on_end: Callable[[Exception | None], None]  # Called once, also after a cancellation.
    # Gets a prompt's cached and total tokens, at the start and after each chunk.
    on_progress: Callable[[int, int], None] = lambda done, total: None
    usage: Usage = field(default_factory=Usage)
    is_cancelled: bool = False  # Any thread may set it.
