"""An answer's counts and speeds: as JSON, and as a line for people."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from foveal.host.threads import thread_count
from foveal.settings import counted

if TYPE_CHECKING:
    from foveal.session.answer import Answer
    from foveal.session.model import SharedModel

_ENDS = {
    "stop": "",
    "length": " (stopped at the limit)",
    "repetition": " (stopped in a loop)",
    "interrupted": " (interrupted)",
}


def json_fields(answer: "Answer", model: "SharedModel") -> dict[str, Any]:
    return {
        "answer": answer.text,
        "reasoning": answer.reasoning,
        "finish_reason": answer.finish_reason,
        "sources": [source.as_json() for source in answer.sources],
        "samples": [asdict(sample) for sample in answer.samples],
        "read": answer.read and answer.read.as_json(),
        "dropped": answer.dropped and answer.dropped.as_json(),
        "prompt_tokens": answer.prompt_tokens,
        "cached_tokens": answer.cached_tokens,
        "new_tokens": answer.new_tokens,
        "reasoning_tokens": answer.reasoning_tokens,
        "first_token_seconds": answer.prefill_seconds,
        "prefill_tokens_per_second": _prefill_speed(answer),
        "decode_tokens_per_second": _decode_speed(answer),
        "exact_fraction": answer.exact_fraction,
        "drafted_tokens": answer.drafted_tokens,
        "accepted_tokens": answer.accepted_tokens,
        "kernel": _kernel(),
        "model": model.name,
        "threshold": model.threshold,
        "weights": model.weights,
        "threads": thread_count(),
    }


def figures_line(answer: "Answer", model: "SharedModel") -> str:
    reading = f" at {_prefill_speed(answer):.0f}/s"
    if answer.cached_tokens:
        reading = f" ({answer.cached_tokens} cached) in {answer.prefill_seconds:.2f} s"
    decode = _decode_speed(answer)
    speed = "" if decode is None else f" at {decode:.1f}/s"
    if answer.reasoning_tokens:
        speed += f", {answer.reasoning_tokens} of them reasoning"
    if answer.drafted_tokens:
        speed += f", {answer.accepted_tokens} of {answer.drafted_tokens} drafted ones accepted"
    if answer.samples:
        speed += f", the best of {len(answer.samples)}"
    exact = f"{answer.exact_fraction:.1%} of keys attended exactly"
    return (
        f"{answer.prompt_tokens} prompt tokens{reading} | "
        f"{answer.new_tokens} new tokens{speed}{_ENDS[answer.finish_reason]} | "
        f"{'converted attention' if model.is_converted else exact} | "
        f"{_kernel()} kernel, {model.weights}, {counted(thread_count(), 'thread')}"
    )


def _prefill_speed(answer: "Answer") -> float:
    return (answer.prompt_tokens - answer.cached_tokens) / answer.prefill_seconds


def _decode_speed(answer: "Answer") -> float | None:
    return (answer.new_tokens - 1) / answer.decode_seconds if answer.new_tokens > 1 else None


def _kernel() -> str:
    from foveal.host.native import lib

    return lib.kernel()
