"""Reuse, drafts, retries and budgets on native models with sliding windows or recurrent states."""

from types import SimpleNamespace

import pytest
import torch

import foveal
from foveal.engine.engine import Engine
from foveal.engine.request import Usage
from foveal.engine.sampling import GenerationSettings
from foveal.engine.store.folder import Folder
from foveal.engine.store.prefixes import PrefixStore
from foveal.hf.engine.model import TransformersModel
from foveal.host.budget import BudgetError
from foveal.host.native import lib
from foveal.models.base import Span

from helpers.engines import NUMBERS, SoloSequence, new_tokens, watch_tokens
from helpers.families import FORGETFUL, varied
from helpers.models import divergence
from helpers.native import native
from helpers.stores import spans, text

pytestmark = pytest.mark.filterwarnings("error:.*prefix store")


@pytest.fixture(params=FORGETFUL)
def loaded(request, reload):
    return reload(varied(request.param), weights="rot8", threshold=0.01, cache_dtype=None)


def engine_for(loaded, stored=False, **options):
    model = native(loaded, 0.01, **options)
    store = PrefixStore(Folder(), 10**9, model) if stored else None
    return Engine(model, NUMBERS, GenerationSettings(), None, store)


def answer(engine, prompt, **options):
    """The new tokens, and how many of the prompt's were cached."""
    usage = Usage()
    return new_tokens(engine, prompt, 12, 1.0, usage, **options), usage.cached_tokens


def test_later_questions_and_retries_do_not_read_the_document_again(loaded):
    engine, document = engine_for(loaded), text(700)
    first, *later = ([*document, n, *text(200)] for n in (2, 3, 4))
    answer(engine, first, branch_point=700)
    for prompt in later:
        expected, _ = answer(engine_for(loaded), prompt)
        assert answer(engine, prompt, branch_point=700) == (expected, 700)
        assert answer(engine, prompt, branch_point=700) == (expected, 900)


def test_a_new_process_starts_from_the_stored_document(loaded):
    document = text(2200)
    answer(engine_for(loaded, stored=True), [*document, 2, 5], branch_point=2200)
    assert spans() == [(0, 2048), (2048, 2200), (2200, 2201)]
    prompt = [*document, 3, 5]
    expected, _ = answer(engine_for(loaded), prompt)
    assert answer(engine_for(loaded, stored=True), prompt) == (expected, 2200)


def test_without_a_branch_point_it_finds_where_questions_begin(loaded):
    engine, document = engine_for(loaded), text(1020)
    prompts = [[*document, n, *text(300)] for n in (2, 3, 4)]
    cached = [answer(engine, prompt)[1] for prompt in prompts]
    assert cached in ([0, 512, 1020], [0, 1020, 1020])  # A window may still hold the point.


def test_a_turn_whose_template_drops_the_end_of_the_last_prompt(loaded):
    engine, history = engine_for(loaded), text(300)
    new_tokens(engine, [*history, 2, 2, 2, 2], 150)
    prompt = [*history, 3, *text(30)]
    tokens, cached = answer(engine, prompt)
    assert 280 <= cached <= 300
    assert tokens == answer(engine_for(loaded), prompt)[0]


@pytest.mark.parametrize("lead", [0, 9])
def test_drafts_change_no_token_and_none_is_read_twice(loaded, lead):
    prompt, usage = text(120), Usage()
    expected = new_tokens(engine_for(loaded), prompt, 40, 1.0)
    told = []

    def guesses():
        """Two right tokens, and then wrong ones."""
        coming = expected[max(len(told) - lead, 0) :]
        return ((token + (i > 1) & 127, 0.99) for i, token in enumerate(coming[:5]))

    proposer = SimpleNamespace(
        layers=[1], lead=lead, add=lambda x, _: told.append(x), guesses=guesses
    )
    engine = engine_for(loaded)
    seen = watch_tokens(engine.model)
    assert new_tokens(engine, prompt, 40, 1.0, usage, proposer=lambda _: proposer) == expected
    assert 20 < usage.accepted_tokens < usage.drafted_tokens
    assert len(seen) == 119 + 40 - usage.accepted_tokens + usage.drafted_tokens


def test_a_drafter_does_not_make_a_shorter_question_read_the_document_again(loaded):
    proposer = SimpleNamespace(layers=[], lead=64, add=lambda *_: None, guesses=list)
    engine, document = engine_for(loaded), text(400)
    options = {"branch_point": 400, "proposer": lambda _: proposer}
    answer(engine, [*document, 2, *text(300)], **options)
    expected, _ = answer(engine_for(loaded), [*document, 3])
    assert answer(engine, [*document, 3], **options) == (expected, 400 - 64)


@pytest.mark.parametrize("is_tentative", [False, True])
def test_a_pass_that_stops_partway_leaves_no_trace(loaded, monkeypatch, is_tentative):
    model, ids = native(loaded), text(200)
    sound, torn = SoloSequence(model), SoloSequence(model)
    for sequence in (sound, torn):
        list(sequence.prefill(ids[:150]))
        sequence.step(ids[150])

    class Interrupted(lib.ForwardPass):
        def run(self, stop, *args):
            super().run(1, *args)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(lib, "ForwardPass", Interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.forward([Span([9, 9], torn.cache, is_tentative=is_tentative)])
    for sequence in (sound, torn):
        assert min(sequence.prefill(ids)) >= 150
    assert torch.equal(torn.step(5), sound.step(5))


def test_a_budget_holds_windows_and_states_too(loaded, tmp_path):
    memory, prompt = 900_000, text(3000)
    engine = engine_for(loaded, memory=memory, folder=tmp_path)
    assert answer(engine, prompt, branch_point=2900) == answer(engine_for(loaded), prompt)
    assert engine.pool._idle[0].cache.nbytes <= engine.model.cache_bytes(3012, 0) <= memory
    assert answer(engine, [*prompt[:2900], 1, 1], branch_point=2900)[1] == 2900
    with pytest.raises(BudgetError, match="windows and states"):
        answer(engine_for(loaded, memory=30_000, folder=tmp_path), prompt)


def test_a_budgets_one_snapshot_is_at_the_documents_end_after_a_short_question(reload, tmp_path):
    loaded = reload(varied("lfm2"), cache_dtype=None)
    engine, document = engine_for(loaded, memory=900_000, folder=tmp_path), text(300)
    cached = [answer(engine, [*document, n, n], branch_point=300)[1] for n in (2, 3)]
    assert cached == [0, 300]


def test_the_one_snapshot_of_a_budget_follows_documents_that_grow(loaded, tmp_path):
    engine, documents = engine_for(loaded, memory=900_000, folder=tmp_path), text(900)
    prompts = [
        (end, [*documents[:end], n, *text(600)]) for end, n in [(300, 1), (900, 0), (900, 1)]
    ]
    assert [answer(engine, x, branch_point=end)[1] for end, x in prompts] == [0, 300, 900]


def test_memory_beside_the_index_is_bounded(loaded):
    model = native(loaded)
    sequence, sizes = SoloSequence(model), []
    for length in range(600, 5000, 600):
        list(sequence.prefill(sequence.ids + text(length - len(sequence.ids))))
        assert sequence.cache.nbytes <= model.cache_bytes(length, 0)
        sizes.append(sum(x.nbytes for x in sequence.cache._layers if x.forgets))
    assert max(sizes[4:]) <= 1.5 * max(sizes[:2])


@pytest.mark.parametrize("is_native_first", [False, True])
def test_segments_pass_between_the_blocks_and_the_modules(loaded, is_native_first):
    """Earlier releases stored these families from transformers' caches."""
    blocks, ids = native(loaded, 0.01), text(300)
    loaded.model.layers[0].register_forward_hook(lambda *_: None)
    modules = TransformersModel(foveal.enable(loaded))
    modules.fingerprint = blocks.fingerprint
    models = [blocks, modules][:: 1 if is_native_first else -1]
    writer, reader = (SoloSequence(x, PrefixStore(Folder(), 10**9, x)) for x in models)
    list(writer.prefill(ids))
    assert list(reader.prefill(ids)) == [300]
    assert divergence(reader.step(5), writer.step(5)) < 1e-3
