"""Turns a chat into tokens, such that nothing in it can spell a control token."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from foveal.errors import FovealError
from foveal.text import history
from foveal.text.calls.harmony import Harmony
from foveal.text.dialect import Dialect, described
from foveal.text.messages import Chat, ChatError, Ending, Json, Message, Role, ToolCall
from foveal.text.pieces import Cuts, control_pattern, encode_pieces, locate_pieces
from foveal.text.template import render
from foveal.text.tokenizer import Offsets, Tokenizer
from foveal.text.turns import has_calls

Turn = tuple[str, str]  # A role and its text.
_EXAMPLE = ToolCall("function_name", '{"argument": "value"}')


def encode_chat(
    tokenizer: Tokenizer, turns: Sequence[Turn], *, closed: bool = False, continued: bool = False
) -> list[int]:
    """The chat template around plain messages, ready for the next answer.

    closed: stop after the last message, and begin no answer
    continued: leave the last message open, for the model to go on with
    """
    ending: Ending = "open" if continued else "closed" if closed else "answer"
    chat = Chat(plain_messages(turns), ending=ending)
    return encode_pieces(tokenizer, prompt_pieces(Dialect(tokenizer), chat))


def plain_messages(turns: Sequence[Turn]) -> list[Message]:
    return [Message(cast(Role, role), text) for role, text in turns]


def encode_raw(tokenizer: Tokenizer, text: str) -> list[int]:
    """A prompt with no template. It gets the tokenizer's start token, unless it has its own."""
    ids, added, _ = tokenizer.encode_in_full(text, add_special=True)
    return ids[added:] if ids[:added] == ids[added : 2 * added] else ids


def locate_chat(tokenizer: Tokenizer, chat: Chat) -> tuple[str, Offsets]:
    """The prompt's text, and each of its tokens' range of characters."""
    _, text, offsets = locate_pieces(tokenizer, prompt_pieces(Dialect(tokenizer), chat))
    if offsets is None:
        raise FovealError("this model's tokenizer cannot tell where its tokens are in a text")
    return text, offsets


def prompt_pieces(dialect: Dialect, chat: Chat) -> list[str]:
    """The prompt's text, cut inside anything in the chat that spells a control token."""
    cuts, uses_tools = Cuts(), bool(chat.tools) or has_calls(chat.messages)
    markers = [*dialect.calls.markers, "<tool_response>", "</tool_response>"] if uses_tools else []
    controls = control_pattern(dialect.tokenizer, True, markers)
    reasoning = chat.reasoning.settled()
    variables = {**cuts.protect(chat.template_kwargs, controls), **dialect.switches(reasoning)}
    messages = list(chat.messages)
    if uses_tools:
        if dialect.thoughts and chat.ending != "open":
            messages = [history.with_reasoning_apart(m, dialect.thoughts) for m in messages]
        messages = history.paired(messages, one_at_a_time=not dialect.calls.takes_several)
    # Without tools, an answer keeps the markup that the template itself looks for.
    in_answers = controls if uses_tools else control_pattern(dialect.tokenizer, False)
    messages = [_protected(message, cuts, controls, in_answers) for message in messages]
    is_told_to_think = dialect.thoughts and variables.get("thinking") and not uses_tools
    if is_told_to_think and messages[0].role == "system" and dialect.thinks_only_without_system:
        messages = history.with_system_in_question(messages)
    if not uses_tools:
        return cuts.split(render(dialect.template, messages, chat.ending, variables))
    tools = cuts.protect([described(tool) for tool in chat.tools], controls)
    text = _render_with_tools(dialect, messages, tools, chat.ending, variables)
    return cuts.split(_with_blank_thoughts(dialect, text, variables, controls))


def _protected(
    message: Message, cuts: Cuts, controls: re.Pattern[str], in_answers: re.Pattern[str]
) -> Message:
    def call_of(call: ToolCall) -> ToolCall:
        arguments = cuts.protect(history.arguments_of(call.arguments), controls)
        name = cuts.protect(call.name, controls)
        return ToolCall(name, json.dumps(arguments, ensure_ascii=False), call.id)

    is_bare_answer = message.role == "assistant" and not message.reasoning
    return Message(
        message.role,
        cuts.protect(message.text, in_answers if is_bare_answer else controls),
        cuts.protect(message.name, controls),
        cuts.protect(message.reasoning, controls),
        [call_of(call) for call in message.calls],
        message.call_id if message.role == "tool" else "",
    )


def _render_with_tools(
    dialect: Dialect, messages: list[Message], tools: list[Json], ending: Ending, variables: Json
) -> str:
    """Writes into the messages' text whatever the template would leave out."""
    shown, calls = dialect.shown, dialect.calls
    if tools and shown.tools:
        variables = {**variables, "tools": tools}
    elif tools:
        messages = history.with_tools_in_text(messages, tools, calls.write([_EXAMPLE]))
    if dialect.thoughts and not shown.reasoning:
        messages = [history.with_reasoning_in_text(m, dialect.thoughts) for m in messages]
    if isinstance(calls, Harmony):  # Its template takes text or reasoning with a call, not both.
        messages = [replace(m, text="") if m.calls and m.reasoning else m for m in messages]
    if shown.results:
        kept = messages if shown.calls else [history.with_calls_in_text(m, calls) for m in messages]
        try:
            if shown.text_last:
                return _render_text_first(dialect, kept, ending, variables)
            return render(dialect.template, kept, ending, variables)
        except ChatError:  # It refuses them in this order.
            pass
    in_text = [history.with_calls_in_text(message, calls) for message in messages]
    return render(dialect.template, history.with_results_in_text(in_text), ending, variables)


def _render_text_first(
    dialect: Dialect, messages: list[Message], ending: Ending, variables: Json
) -> str:
    """Gemma's template would put a message's text after its results, and end the turn there."""
    silent = [replace(message, text="") if message.calls else message for message in messages]
    opening = dialect.calls.opening
    first, *sections = render(dialect.template, silent, ending, variables).split(opening)
    texts = [m.text if index == 0 else "" for m in messages for index in range(len(m.calls))]
    if len(texts) != len(sections):  # Not every marker opens one call.
        return render(dialect.template, messages, ending, variables)
    return first + "".join(t + opening + rest for t, rest in zip(texts, sections, strict=True))


def _with_blank_thoughts(
    dialect: Dialect, text: str, variables: Json, controls: re.Pattern[str]
) -> str:
    """Gives past answers the empty reasoning with which the template began them.

    Qwen's and Gemma's templates leave it out later, so all that follows would be read again.
    """
    if (thoughts := dialect.thoughts) is None:
        return text
    header, opening, rest = dialect.answer_opening(variables).partition(thoughts.opening)
    if rest.strip() != thoughts.closing or not controls.search(header):
        return text  # Only with a control token is a header one that no message can spell.
    bare_header = f"{re.escape(header)}(?!{re.escape(opening)})"
    return re.sub(bare_header, lambda _: header + opening + rest, text)
