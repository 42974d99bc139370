"""Reads a document once under a capture, and measures what the model did."""

import warnings
from collections.abc import Sequence
from typing import cast

from foveal import probe
from foveal.documents.document import Document, joined
from foveal.engine.request import FinishReason, Request
from foveal.errors import FovealError
from foveal.hf.enable import status
from foveal.hf.engine.model import TransformersModel
from foveal.loading.engine import start_engine
from foveal.loading.opened import OpenedModel
from foveal.session.prompt import build_prompt, locate_document, shortened
from foveal.text.detokenizer import Detokenizer
from foveal.text.tokenizer import Tokenizer
from foveal.tools.inspect.passages import Reply, attribute
from foveal.tools.inspect.report import PER_HEAD, Report, mean, measure

_ANSWER_SHARE = 8  # A text that must be cut leaves one part in so many of the window to the answer.


def inspect(
    opened: OpenedModel,
    threshold: float,
    documents: Sequence[Document],
    question: str | None = None,
    *,
    max_tokens: int | None = None,
    max_new_tokens: int | None = None,
    samples: int,
) -> tuple[Report, str]:
    """Also returns the text that was read, which the report's places refer to."""
    tokenizer = opened.tokenizer
    if opened.is_converted:
        raise FovealError(f"{opened.name} is converted; inspect the original model")
    document, part = _fitted(opened, joined(documents), question or "", max_tokens, max_new_tokens)
    if not document.text.strip():
        raise FovealError("none of the text fits; raise --max-tokens or shorten the question")
    if part:
        warnings.warn(f"inspecting {part}", stacklevel=1)
    prompt = build_prompt(tokenizer, [document], question or "")
    opened.check_prompt(prompt)
    spans = locate_document(tokenizer, document, question) if question else {}
    engine = start_engine(opened, threshold, cache=False, modules=True)
    model = cast(TransformersModel, engine.model).module
    limit = engine.answer_limit(len(prompt), max_new_tokens)
    answer: list[int] = []
    reason: FinishReason | None = None

    def respond() -> tuple[list[int], FinishReason | None]:
        greedy = engine.settings.sampling(prompt, limit, temperature=0, seed=None)
        deltas = list(engine.stream(Request([prompt], greedy, max_new_tokens)))
        return [token for delta in deltas for token in delta.tokens], deltas[-1].finish_reason

    # LongRoPE reads a text again when it turns long, and a capture follows one reading.
    if question and len(prompt) <= (engine.model.traits.long_rope_from or 0) < len(prompt) + limit:
        answer, reason = respond()
        engine.pool.clear()
    with probe.capture(model, samples=samples, answer_from=len(prompt)) as trace:
        if question and not answer:
            answer, reason = respond()
        else:
            list(engine.stream(Request([prompt + answer[:-1]], max_new_tokens=0)))

    reply = None
    if question and reason:
        pieces = _pieces(tokenizer, answer[:-1] if reason == "stop" else answer)
        found = attribute(trace, document.text, spans, pieces)
        reply = Reply(question, "".join(pieces), reason, *found)
    paths = status(model)
    layers = measure(trace, [layer.reason for layer in paths.layers])
    report = Report(
        model=opened.name,
        weights=paths.weights,
        threshold=paths.threshold or 0.0,
        document=document.name + (f" and {len(documents) - 1} more" if documents[1:] else ""),
        part=part,
        characters=len(document.text),
        tokens=trace.tokens,
        samples=len(trace.positions),
        means={name: mean(layers, name) for name in PER_HEAD},
        layers=layers,
        answer=reply,
    )
    return report, document.text


def _fitted(
    opened: OpenedModel,
    document: Document,
    question: str,
    max_tokens: int | None,
    answer: int | None,
) -> tuple[Document, str | None]:
    """As much as fits the window. A text that fits whole is never cut for a longer answer."""
    tokenizer, window = opened.tokenizer, opened.context_length
    if window is None:
        return shortened(document, tokenizer, max_tokens)

    def length(document: Document) -> int:
        return len(build_prompt(tokenizer, [document], question))

    opened.check_size([question])
    frame = build_prompt(tokenizer, [Document(document.name, ".")], question)
    opened.check_prompt(frame)
    count = min(max_tokens or window, window)
    kept, part = shortened(document, tokenizer, count)
    if length(kept) <= window:
        return kept, part
    answer = (answer or window // _ANSWER_SHARE) if question else 0
    # In proportion, since text that spells control tokens takes more tokens in a prompt than alone.
    room = window - len(frame) - min(answer, (window - len(frame)) // 2)
    while (used := length(kept) - len(frame)) > room and count > 1:
        count = max(count * room // used, 1)
        kept, part = shortened(document, tokenizer, count)
    return kept, part


def _pieces(tokenizer: Tokenizer, answer: list[int]) -> list[str]:
    detokenizer = Detokenizer(tokenizer)
    pieces = [detokenizer.add(token) for token in answer]
    if pieces:
        pieces[-1] += detokenizer.end()
    return pieces
