"""Turning documents and a question into tokens."""

import re
import secrets
import warnings
from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from foveal.engine.documents import Document
from foveal.errors import FovealError

# Fixed, because some templates put today's date in their default one.
SYSTEM = "You are a careful assistant. Answer the question from the documents."


def build_prompt(
    tokenizer: PreTrainedTokenizerBase,
    documents: Sequence[Document],
    question: str,
    system: str | None = None,
) -> list[int]:
    """The chat template around the documents and then the question, ready for the answer."""
    parts = [f"Document: {document.name}\n\n{document.text.strip()}" for document in documents]
    request = "\n\n".join([*parts, f"Question: {question}"])
    system = SYSTEM if system is None else system
    # The user's text is cut inside anything that spells a control token, and tokenised in pieces.
    cut = secrets.token_hex(16)
    controls = _control_pattern(tokenizer)
    system, request = (controls.sub(lambda m: m[0] + cut, text) for text in (system, request))
    first, *rest = _render(tokenizer, system, request).split(cut)
    ids: list[int] = tokenizer.encode(first, add_special_tokens=not tokenizer.chat_template)
    for piece in rest:
        ids += tokenizer.encode(piece, add_special_tokens=False)
    return ids


def _control_pattern(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    """Matches the first character of each control token."""
    template = str(tokenizer.chat_template)
    controls = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special or (token.content.strip() and token.content in template)
    ]
    spellings = "|".join(re.escape(text) for text in controls if len(text) > 1) or "(?!)"
    return re.compile(f"(?={spellings}).", re.DOTALL)


def _render(tokenizer: PreTrainedTokenizerBase, system: str, request: str) -> str:
    joined = f"{system}\n\n{request}".lstrip()
    if not tokenizer.chat_template:
        warnings.warn("this model has no chat template; using a plain prompt", stacklevel=1)
        return f"{joined}\n\nAnswer:"

    def apply(**turns: str) -> str:
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )

    try:
        return apply(system=system, user=request)
    except TemplateError:  # Some templates have no system role.
        try:
            return apply(user=joined)
        except TemplateError as error:
            raise FovealError(f"the model's chat template failed: {error}") from error
