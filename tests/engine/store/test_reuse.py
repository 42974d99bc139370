"""Whatever the store and the cache held, a sequence gives the logits of the plain model."""

import random
import shutil
from itertools import zip_longest
from pathlib import Path

import pytest
import torch

import foveal
from foveal.engine.store.clients import OWNER
from foveal.engine.store.contents import holdings
from foveal.engine.store.folder import Folder
from foveal.engine.tokens import common_prefix
from foveal.errors import FovealError

from helpers.models import CACHES, LONGROPE, assert_same, enabled, tiny
from helpers.stores import check, sequence, spans, text

pytestmark = pytest.mark.filterwarnings("ignore:Foveal can serve no layer", "error:.*prefix store")


@pytest.mark.parametrize(
    ("kind", "client"), [*((kind, OWNER) for kind in [*CACHES, "longrope"]), ("index", "a")]
)
def test_warm_equals_cold_through_edits_restarts_and_losses(kind, client):
    family, changes = CACHES.get(kind, ("phi3", LONGROPE))
    dense, rng = tiny(family, **changes), random.Random(1)
    model, texts, reused = enabled(dense), [text(800)], 0
    current = sequence(model, client=client)
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: seen.extend(x[0][0]))
    for _ in range(14):
        base = rng.choice(texts)
        keep = rng.choice([len(base), len(base) - 1, 512, rng.randrange(len(base))])
        texts.append(base[:keep] + text(rng.choice([1, 2, 130])))
        if rng.random() < 0.5:
            current = sequence(model, client=client)
        if rng.random() < 0.2 and (stored := sorted(Folder().segments(), key=lambda s: s.name)):
            Folder().remove(rng.choice(stored))
        seen.clear()
        cached = check(current, dense, texts[-1], 300)
        assert len(seen) == len(texts[-1]) - cached
        reused += cached
    assert reused > 2000


def test_the_longest_common_prefix_is_reused_and_stored_once(models):
    model, dense = models
    rng, texts = random.Random(0), [text(1101)]
    assert check(sequence(model), dense, texts[0]) == 0
    distinct = 1100
    for _ in range(10):
        ids = rng.choice(texts)[: rng.randrange(1200)] + text(rng.choice([1, 40, 600]))
        longest = max(common_prefix(ids[:-1], other[:-1]) for other in texts)
        assert check(sequence(model), dense, ids) == longest
        texts.append(ids)
        distinct += len(ids) - 1 - longest
    assert sum(stop - start for start, stop in spans()) == distinct


@pytest.mark.parametrize("weights", ["rot8", "float32"])
def test_the_fast_path_gives_the_same_bits_from_the_store(reload, weights):
    model = reload(tiny("granitemoe"), weights=weights, threshold=0.01, cache_dtype=None)
    ids = text(2300)
    for length in (7, 509, 1300):  # Read in other chunks than a fresh run's, and token by token.
        current = sequence(model)
        list(current.prefill(ids[:length]))
        for token in ids[length : length + 5]:
            current.step(token)
        list(current.prefill(ids[: length + 6]))
    warm, cold = sequence(model), sequence(model, stored=False)
    assert [min(each.prefill(ids)) for each in (warm, cold)] == [1306, 0]
    assert torch.equal(warm.step(5), cold.step(5))


MAMBA = {"mamba_n_heads": 12, "mamba_d_head": 16, "mamba_d_state": 8, "attn_layer_indices": [1]}


@pytest.mark.filterwarnings("ignore:transformers continues")
@pytest.mark.parametrize(
    ("family", "changes"), [("mamba", {"intermediate_size": ...}), ("bamba", MAMBA)]
)
def test_models_that_would_drop_their_state_or_position(family, changes):
    dense, ids = tiny(family, **changes), text(40)
    model = enabled(dense)
    assert [check(sequence(model), dense, ids[:length]) for length in (20, 40)] == [0, 19]


@pytest.mark.parametrize("family", ["recurrent_gemma", "rwkv"])
def test_a_state_outside_the_cache_is_refused(family):
    with pytest.raises(FovealError, match="do not keep their state"):
        sequence(enabled(tiny(family, num_hidden_layers=3)))


def test_sequences_that_take_turns_share_the_work(models):
    ids, pair = text(2100), [sequence(models[0]) for _ in range(2)]
    list(zip_longest(*(each.prefill(ids) for each in pair)))
    assert sum(each.computed for each in pair) == 2100
    assert all(check(each, models[1], [*ids, 5]) == 2100 for each in pair)


def test_layers_that_forget_return_to_their_branch_points():
    dense = tiny("gemma3_text")
    model, document = enabled(dense), text(600)
    current = sequence(model, stored=False)
    first, second = document + text(9), document + text(9)
    assert [check(current, dense, ids, 600) for ids in (first, first, second)] == [0, 608, 600]
    assert [check(sequence(model), dense, ids, 600) for ids in (first, second)] == [0, 600]


@pytest.mark.parametrize("length", [599, 600, 601, 602])
def test_longrope_reads_again_when_a_text_turns_long(length):
    dense, ids = tiny("phi3", **LONGROPE), text(605)
    current = sequence(enabled(dense))
    check(current, dense, ids[:length])
    for stop in range(length + 1, 605):
        assert_same(current.step(ids[stop - 1]), dense(torch.tensor([ids[:stop]])).logits[:, -1])
    check(current, dense, ids[:590])


@pytest.mark.parametrize("kind", ["index", "sliding", "linear"])
def test_an_interrupted_read_resumes(kind):
    family, changes = CACHES[kind]
    dense, ids = tiny(family, **changes), text(1200)
    model, calls = enabled(dense), []

    def interrupt(*_):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt

    current = sequence(model)
    model.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(current.prefill(ids))
    assert next(sequence(model).prefill(ids)) == 1024
    assert check(current, dense, ids) == 1024


def test_another_model_or_setting_misses(models):
    model, dense = models
    ids = text(200)
    check(sequence(model), dense, ids)
    half = foveal.enable(enabled(dense), threshold=0)
    turned = tiny(rope_theta=500.0)
    turned.load_state_dict(dense.state_dict())
    others = [enabled(tiny()), enabled(dense, 0.01), half, enabled(turned)]
    assert [next(sequence(other).prefill(ids)) for other in others] == [0, 0, 0, 0]
    assert next(sequence(enabled(dense)).prefill(ids)) == 199


@pytest.mark.parametrize("kind", ["index", "sliding"])
def test_each_client_finds_only_its_own_texts(kind):
    family, changes = CACHES[kind]
    dense, ids = tiny(family, **changes), text(41)
    model, clients = enabled(dense), [OWNER, "a" * 32, "b" * 32]
    for expected in (0, 40):
        assert [check(sequence(model, client=c), dense, ids) for c in clients] == [expected] * 3
    assert [holding.tokens for holding in holdings(Folder())] == [120]


@pytest.mark.parametrize("stored", [False, True])
def test_a_clients_guess_is_confirmed_only_by_whole_blocks(models, stored):
    model, dense = models
    secret = text(41)
    for right in (15, 16, 17, 31, 32, 39, 40):
        for wrong in ([], [secret[right] ^ 1]):
            client = f"{right}{len(wrong)}"  # A new one, which has made no guess before.
            first = (
                sequence(model, client=client)
                if stored
                else sequence(model, client=client, stored=False)
            )
            list(first.prefill(secret[:-1]))
            current = sequence(model, client=client) if stored else first
            cached = check(current, dense, [*secret[:right], *wrong, 5])
            assert cached == (40 if right == 40 else right // 16 * 16)


def test_format_version_1_is_found(store):
    """These files stand for what users have stored. Never write them again."""
    fixtures = Path(__file__).parents[2] / "fixtures" / "v1"
    shutil.copytree(fixtures / store.name, store)
    model, ids = (
        foveal.load(fixtures / "model", weights="int8"),
        torch.arange(660).square()[None] % 61,
    )
    current = sequence(model)
    assert list(current.prefill(ids[0, :-1].tolist())) == [650, 659]
    logits = current.step(int(ids[0, -1]))
    torch.testing.assert_close(logits, model(ids).logits[:, -1], atol=0.1, rtol=0)
