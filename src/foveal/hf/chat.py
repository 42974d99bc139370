"""Turning messages into tokens, such that no message can spell a control token."""

import re
import secrets
import warnings
from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from foveal.errors import FovealError

# Some templates always ask for the date, which would void the stored prefix each day.
_UNDATED = "{% macro strftime_now(form) %}unknown{% endmacro %}\n"
_PLAIN_LABELS = {"system": "\n\n", "user": "\n\nQuestion: ", "assistant": "\n\nAnswer:"}

Message = tuple[str, str]  # A role and its text.


def encode_chat(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], *, closed: bool = False
) -> list[int]:
    """The chat template around the messages, ready for the next answer unless `closed`."""
    # Text is cut inside anything that spells a control token, and tokenised in pieces. An answer
    # keeps the markup that the template itself looks for, such as <think>.
    cut = secrets.token_hex(16)
    controls = [control_pattern(tokenizer, markup) for markup in (True, False)]
    marked = [
        (role, controls[role == "assistant"].sub(lambda m: m[0] + cut, text))
        for role, text in messages
    ]
    first, *rest = _render(tokenizer, marked, closed).split(cut)
    plain = not tokenizer.chat_template
    ids: list[int] = tokenizer.encode(first, add_special_tokens=plain, verbose=False)
    # SentencePiece would put a space before each piece, so a line end goes first and is dropped.
    lead = tokenizer.encode("\n", add_special_tokens=False) if rest else []
    for piece in rest:
        led = tokenizer.encode(f"\n{piece}", add_special_tokens=False, verbose=False)
        apart = led[: len(lead)] == lead
        ids += led[len(lead) :] if apart else tokenizer.encode(piece, add_special_tokens=False)
    return ids


def control_pattern(tokenizer: PreTrainedTokenizerBase, markup: bool) -> re.Pattern[str]:
    """Matches the first character of each special token, and with `markup` of the template's."""
    template = str(tokenizer.chat_template)
    controls = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special or (markup and token.content.strip() and token.content in template)
    ]
    spellings = "|".join(re.escape(text) for text in controls if len(text) > 1) or "(?!)"
    return re.compile(f"(?={spellings}).", re.DOTALL)


def _render(tokenizer: PreTrainedTokenizerBase, messages: list[Message], closed: bool) -> str:
    joined = messages
    if [role for role, _ in messages[:2]] == ["system", "user"]:
        joined = [("user", f"{messages[0][1]}\n\n{messages[1][1]}".lstrip()), *messages[2:]]
    if not tokenizer.chat_template:
        warnings.warn("this model has no chat template; using a plain prompt", stacklevel=1)
        later = (_PLAIN_LABELS[role] + text for role, text in joined[1:])
        return joined[0][1] + "".join(later) + ("" if closed else _PLAIN_LABELS["assistant"])

    def apply(turns: list[Message]) -> str:
        text = tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            tokenize=False,
            add_generation_prompt=not closed,
            chat_template=_UNDATED + tokenizer.get_chat_template(),
        )
        return str(text)

    try:
        return apply(messages)
    except TemplateError:  # Some templates have no system role.
        try:
            return apply(joined)
        except TemplateError as error:
            raise FovealError(f"the model's chat template failed: {error}") from error
