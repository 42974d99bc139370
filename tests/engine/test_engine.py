"""Requests that share the engine's steps."""

import random
import sys
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from foveal.engine import engine as engine_module
from foveal.engine import request_state
from foveal.engine.engine import Engine
from foveal.engine.lookup import Lookup
from foveal.engine.request import Request, RequestHandle, Usage
from foveal.engine.sampling import GenerationSettings, SamplingParams
from foveal.loading.opened import open_model

from helpers.engines import NUMBERS, before_forward, engine_of, new_tokens
from helpers.models import LONGROPE, enabled, tiny, tokens


@pytest.fixture
def start(save_tiny):
    def start(family="llama", **options):
        model, _ = open_model(str(save_tiny(family)), "rot8").load(0.01)
        return Engine(model, NUMBERS, GenerationSettings(), 8192, **options)

    return start


def text(length):
    return tokens(length)[0].tolist()


def submit(engine, request):
    result = SimpleNamespace(deltas=[], ends=[])
    result.handle = RequestHandle(result.deltas.append, result.ends.append)
    engine.submit(request, result.handle)
    return result


def finish(engine):
    while engine.scheduler.requests:
        engine.step()


def watch_sizes(engine):
    sizes = []
    before_forward(engine.model, lambda spans: sizes.append([len(x.tokens) for x in spans]))
    return sizes


@pytest.mark.parametrize(("family", "memory"), [("llama", None), ("granitemoe", 600_000)])
def test_no_bit_depends_on_neighbours_chunks_or_threads(
    start, family, memory, set_threads, monkeypatch
):
    engine, rng = start(family, cache_memory=memory), random.Random(0)
    requests = [
        Request(
            [text(rng.choice([1, 30, 600, 1100])) for _ in range(rng.choice([1, 2]))],
            SamplingParams(seed=seed),
            max_new_tokens=rng.choice([1, 25]),
            choices=rng.choice([1, 2]),
            logprobs=3,
            proposer=rng.choice([None, Lookup]),
        )
        for seed in range(8)
    ]
    set_threads(1)
    expected = [list(engine.stream(replace(request, proposer=None))) for request in requests]
    engine.pool.clear()
    set_threads(3)
    monkeypatch.setattr(request_state, "_RESERVE_TOKENS", 4)
    sizes, results = watch_sizes(engine), []
    for request in requests:
        results.append(submit(engine, request))
        engine.step()
    finish(engine)
    assert [result.deltas for result in results] == expected
    assert [result.ends for result in results] == [[None]] * 8
    assert max(map(len, sizes)) > 2
    assert any(len(step) > 1 and step[-1] >= 32 for step in sizes)


def test_a_prompt_and_an_answer_share_the_time_and_the_answer_never_waits_long(start, monkeypatch):
    engine, clock = start(), SimpleNamespace(now=0.0)
    sizes = watch_sizes(engine)

    def tick(spans):  # A step takes 20 ms, and 2 ms for each token.
        clock.now += 0.02 + 0.002 * sum(len(span.tokens) for span in spans)

    before_forward(engine.model, tick)
    monkeypatch.setattr(engine_module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    answer = submit(engine, Request([[5]], max_new_tokens=1000))
    engine.step()
    prompt = submit(engine, Request([text(1500)], max_new_tokens=0))
    while not prompt.ends:
        engine.step()
    assert answer.handle.usage.completion_tokens == len(sizes)
    assert 64 <= max(step[-1] for step in sizes) <= 125
    assert 0.022 * sizes.count([1]) == pytest.approx(clock.now / 2, rel=0.1)


def test_a_failed_pass_ends_only_the_request_that_caused_it(start):
    engine = start()
    requests = [Request([text(20)], SamplingParams(0), 12) for _ in range(3)]
    expected = [list(engine.stream(request)) for request in requests]
    engine.pool.clear()
    results, forward = [submit(engine, request) for request in requests], engine.model.forward
    bad = []

    def fail(spans):
        logits = forward(spans)
        bad.extend(span.cache for span in spans if span.tokens == requests[1].prompts[0][:-1])
        if any(span.cache is cache and len(cache) > 25 for span in spans for cache in bad):
            raise MemoryError
        return logits

    engine.model.forward = fail
    finish(engine)
    assert [type(result.ends[0]) for result in results] == [type(None), MemoryError, type(None)]
    assert [result.deltas for result in results] == [expected[0], expected[1][:6], expected[2]]


def test_a_cancelled_request_leaves_its_cache_for_the_next(start):
    engine, request = start(), Request([text(1300)], max_new_tokens=1)
    first = submit(engine, request)
    engine.step()
    first.handle.is_cancelled = True
    finish(engine)
    second = submit(engine, request)
    finish(engine)
    assert (first.ends, first.deltas, second.handle.usage.cached_tokens) == ([None], [], 512)


def test_a_request_with_many_prompts_gets_no_more_time_than_another(start, monkeypatch):
    engine, clock = start(), SimpleNamespace(now=0.0)
    sizes = watch_sizes(engine)

    def tick(spans):
        clock.now += 0.001 * sum(len(span.tokens) for span in spans)

    before_forward(engine.model, tick)
    monkeypatch.setattr(engine_module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    answer = submit(engine, Request([[5]], max_new_tokens=1000))
    many = submit(engine, Request([text(30) for _ in range(10)], max_new_tokens=1))
    while not many.ends:
        engine.step()
    assert answer.handle.usage.completion_tokens == pytest.approx(sum(map(sum, sizes)) / 2, rel=0.1)


def test_the_pages_of_a_cancelled_prompt_stay_counted(start):
    engine = start(cache_memory=10**8)
    result = submit(engine, Request([text(1300)], max_new_tokens=1))
    engine.step()
    result.handle.is_cancelled = True
    finish(engine)
    assert engine.pool.used == engine.pool.bytes_for(1299)


def test_a_prompt_that_is_only_cached_counts_its_last_token_too(start):
    engine, ids, usage = start(), text(30), Usage()
    list(engine.stream(Request([ids[:20], ids], max_new_tokens=0), usage))
    assert (usage.prompt_tokens, usage.cached_tokens) == (50, 20)


def test_a_text_that_has_turned_long_keeps_its_cache_from_other_conversations():
    short = LONGROPE | {"original_max_position_embeddings": 24}
    engine, ids, usage = (
        engine_of(enabled(tiny("phi3", **short)), cache_memory=10**9),
        text(20),
        Usage(),
    )
    ids += new_tokens(engine, ids, 8)
    new_tokens(engine, text(20), 1)
    new_tokens(engine, ids, 1, usage=usage)
    assert usage.cached_tokens == 27


def interrupt_at(stop, work):
    """Raises Ctrl-C where `work` reaches the line `stop`. Returns the engine's lines that ran."""
    lines = {}

    def on_line(frame, event, _):
        if event == "line":
            lines[line := (frame.f_code.co_filename, frame.f_lineno)] = None
            if line == stop:
                raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        return on_line if "foveal/engine/" in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        with suppress(KeyboardInterrupt):
            work()
    finally:
        sys.settrace(before)
    return list(lines)


def test_after_ctrl_c_at_any_line_the_next_answer_is_right_and_has_the_only_cache(start):
    engine, ids = start(), text(12)
    expected = new_tokens(engine, ids, 3)
    other = Request([ids[:6] + text(6)], max_new_tokens=2, choices=2, proposer=Lookup)

    def work():
        list(engine.stream(other))

    lines = interrupt_at(None, work)
    assert len(lines) > 200
    for line in lines:
        interrupt_at(line, work)
        assert new_tokens(engine, ids, 3) == expected, line
        assert (len(engine.pool._reserved), engine.scheduler.requests) == (1, []), line
