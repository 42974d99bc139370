"""Turns documents and a question into tokens."""

import json
from collections.abc import Sequence
from itertools import cycle

from foveal.documents.document import Document, section
from foveal.errors import FovealError
from foveal.text.chat import Turn, locate_chat, plain_messages, prompt_pieces
from foveal.text.dialect import Dialect
from foveal.text.messages import Chat, Json
from foveal.text.pieces import encode_pieces
from foveal.text.tokenizer import Tokenizer

# Fixed, because some templates put today's date in their default one.
SYSTEM = "You are a careful assistant. Answer the question from the documents."
SYSTEM_WITHOUT_DOCUMENTS = "You are a careful assistant."
PASSAGES_LEAD = (
    "These are only some passages of the documents, chosen for the question. The rest is not shown."
)
_LONGEST_TOKEN = 32  # In characters.


def build_chat(
    documents: Sequence[Document],
    question: str,
    system: str | None = None,
    history: Sequence[tuple[str, str]] = (),
) -> Chat:
    """The documents and the conversation, ready for the next answer.

    history: the earlier questions, each with its answer
    """
    (_, system), *turns = chat_messages(documents, question, system, history)
    return chat_of(system, [text for _, text in turns])


def chat_of(system: str, texts: Sequence[str]) -> Chat:
    """`texts` are the user's and the model's in turn."""
    # On a CPU, thinking delays an answer by minutes. "/think" is SmolLM3's and Qwen3's word for it.
    thinking = "/think" in system.split()
    messages = plain_messages([("system", system), *zip(cycle(["user", "assistant"]), texts)])
    return Chat(messages, template_kwargs={"enable_thinking": thinking})


def default_system(has_documents: bool) -> str:
    return SYSTEM if has_documents else SYSTEM_WITHOUT_DOCUMENTS


def with_sections(sections: Sequence[str], question: str) -> str:
    return "\n\n".join([*sections, f"Question: {question}"]) if sections else question


def build_prompt(
    tokenizer: Tokenizer,
    documents: Sequence[Document],
    question: str,
    system: str | None = None,
    history: Sequence[tuple[str, str]] = (),
) -> list[int]:
    """The tokens of `build_chat`."""
    chat = build_chat(documents, question, system, history)
    return encode_pieces(tokenizer, prompt_pieces(Dialect(tokenizer), chat))


def with_schema(question: str, schema: Json | None) -> str:
    """A grammar only rules tokens out. The model must also be told what the fields are for."""
    if schema is None:
        return question
    text = json.dumps(schema, ensure_ascii=False)
    return f"{question}\n\nAnswer in JSON that is valid under this schema: {text}"


def locate_document(
    tokenizer: Tokenizer, document: Document, question: str
) -> dict[int, tuple[int, int]]:
    """For each of `build_prompt`'s positions that holds some of the document, its characters."""
    rendered, spans = locate_chat(tokenizer, build_chat([document], question))
    body = document.text.strip()
    start = rendered.find(section(document))
    if start < 0:
        raise FovealError("the model's chat template rewrites the document's text")
    start += len(section(document)) - len(body)
    stop, shift = start + len(body), document.text.index(body) - start
    inside = ((i, max(a, start), min(b, stop)) for i, (a, b) in enumerate(spans))
    return {position: (a + shift, b + shift) for position, a, b in inside if a < b}


def shortened(
    document: Document, tokenizer: Tokenizer, max_tokens: int | None
) -> tuple[Document, str | None]:
    """The first `max_tokens` of a document and, if that is not all of it, a phrase that says so."""
    if max_tokens is None:
        return document, None
    # Tokenising megabytes takes gigabytes, and no token is nearly this long on average.
    text = document.text[: _LONGEST_TOKEN * max_tokens + 100_000]
    ids, _, offsets = tokenizer.encode_in_full(text, special_as_text=True)
    if len(ids) <= max_tokens and text == document.text:
        return document, None
    total = len(ids) if text == document.text else f"more than {len(ids)}"
    part = f"the first {max_tokens} of the text's {total} tokens"
    if offsets is None:
        return Document(document.name, tokenizer.decode(ids[:max_tokens])), part
    end = offsets[max_tokens][0] if max_tokens < len(offsets) else len(text)
    return Document(document.name, text[:end]), part


def chat_messages(
    documents: Sequence[Document],
    question: str,
    system: str | None = None,
    history: Sequence[tuple[str, str]] = (),
) -> list[Turn]:
    """The messages of `build_chat`."""
    turns = [*(text for pair in history for text in pair), question]
    turns[0] = with_sections([section(document) for document in documents], turns[0])
    system = default_system(bool(documents)) if system is None else system
    return [("system", system), *zip(cycle(["user", "assistant"]), turns)]
