"""Turning documents and a question into tokens."""

from collections.abc import Sequence
from itertools import cycle

from transformers import PreTrainedTokenizerBase

from foveal.engine.documents import Document
from foveal.hf.chat import encode_chat

# Fixed, because some templates put today's date in their default one.
SYSTEM = "You are a careful assistant. Answer the question from the documents."
SYSTEM_WITHOUT_DOCUMENTS = "You are a careful assistant."


def build_prompt(
    tokenizer: PreTrainedTokenizerBase,
    documents: Sequence[Document],
    question: str,
    system: str | None = None,
    history: Sequence[tuple[str, str]] = (),
) -> list[int]:
    """The chat template around the documents and the conversation, ready for the next answer.

    history: the earlier questions, each with its answer
    """
    turns = [*(text for pair in history for text in pair), question]
    if documents:
        parts = [f"Document: {document.name}\n\n{document.text.strip()}" for document in documents]
        turns[0] = "\n\n".join([*parts, f"Question: {turns[0]}"])
    if system is None:
        system = SYSTEM if documents else SYSTEM_WITHOUT_DOCUMENTS
    messages = zip(cycle(["user", "assistant"]), turns)
    return encode_chat(tokenizer, [("system", system), *messages])
