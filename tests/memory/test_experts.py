import copy
import errno
import gc
import os
import pickle
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch

import foveal
from foveal.errors import FovealError
from foveal.hf.packed.modules import OffloadedExperts, PackedExperts
from foveal.memory.experts import (
    LruPolicy,
    SpAc,
    SpAcPolicy,
    balance,
    offload_experts,
    update_scores,
)
from foveal.ops.experts.slots import Costs, Prefetch, Slots
from foveal.ops.packed import ExpertLayout

from helpers.models import stepwise, tiny, tokens

MIXTURE = {"num_local_experts": 7, "num_experts_per_tok": 3, "num_hidden_layers": 3}
EXPERT = ExpertLayout(1, 96, 64, ("rot8",) * 3).expert_bytes
RELEASE = SpAc(window=None, threshold=1)
EAGER = SpAc(promote=1, threshold=4)  # It prefetches whatever the timings are.
POLICIES = ["lru", SpAc(), RELEASE, EAGER]
STOPS = [40, 41, 42, 51, 52, 55, 64, 65]  # A prompt, decoding and verification.


@pytest.fixture
def model(reload):
    return reload(tiny("granitemoe", **MIXTURE), weights="rot8")


def store_of(model):
    return next(x.store for x in model.modules() if isinstance(x, OffloadedExperts))


def run(slots, layer, needed):
    """Each wave's experts, and those among them that were read."""
    waves = []
    for wave in slots.waves(layer, needed):
        for expert, slot in wave.missing.items():
            slots.fill(slot, layer, expert)
        waves.append((list(wave.slots), list(wave.missing)))
    return waves


@pytest.mark.parametrize("path", ["native", "hooked", "mixtral"])
def test_outputs_are_identical_under_every_budget_and_policy(reload, path):
    model = reload(
        tiny("mixtral" if path == "mixtral" else "granitemoe", **MIXTURE), weights="rot8"
    )
    if path == "hooked":
        model.model.layers[0].register_forward_hook(lambda *_: None)
    ids = tokens(65, batch=2)
    expected = stepwise(model, ids, STOPS)
    for budget in (EXPERT, 3 * EXPERT - 1, "25%", "50%", "100%"):
        for policy in POLICIES:
            traffic = offload_experts(model, budget, policy=policy)
            assert torch.equal(stepwise(model, ids, STOPS), expected)
            assert traffic.misses
    assert (foveal.status(model).unfused_reason is None) == (path == "native")
    assert traffic.bytes_read == traffic.resident_bytes == 21 * EXPERT


def test_generating_with_drafts(model):
    ids = tokens(10).repeat(1, 3)
    options = {"max_new_tokens": 30, "do_sample": False, "prompt_lookup_num_tokens": 8}
    expected = model.generate(ids, **options)
    offload_experts(model, "25%", policy=SpAc())
    assert torch.equal(model.generate(ids, **options), expected)


def test_gradients_and_saved_weights_are_those_of_the_resident_model(model, tmp_path):
    def gradient():
        with torch.enable_grad(), pytest.warns(match="gradients"):
            return torch.autograd.grad(model(inputs_embeds=x).logits.sum(), x)[0]

    x = torch.randn(1, 5, 96, requires_grad=True)
    expected = gradient()
    model.save_pretrained(tmp_path / "resident")
    offload_experts(model, EXPERT)
    model.save_pretrained(tmp_path / "offloaded")
    assert torch.equal(gradient(), expected)
    ours, theirs = (tmp_path / name / "model.safetensors" for name in ("offloaded", "resident"))
    assert ours.read_bytes() == theirs.read_bytes()


def test_saved_caches_serve_both_models_and_no_other(model, reload, tmp_path):
    offloaded, ids, path = copy.deepcopy(model), tokens(20), tmp_path / "cache"
    offload_experts(offloaded, "25%")
    for writer, reader in ((model, offloaded), (offloaded, model)):
        cache = writer(ids[:, :19], use_cache=True).cache
        cache.save(path)
        logits = reader(ids[:, 19:], cache=foveal.Cache.load(path, reader)).logits
        assert torch.equal(logits, writer(ids[:, 19:], cache=cache).logits)
    model.model.layers[1].block_sparse_moe.experts.packed[3, 0] ^= 1
    offload_experts(model, "25%")
    with pytest.raises(FovealError, match=r"other weights: layers\.1\.block_sparse_moe\.experts"):
        foveal.Cache.load(path, model)


def test_offloading_while_loading(model, tmp_path):
    early = foveal.load(tmp_path / "model", experts="25%", threshold=0, cache_dtype=torch.float32)
    assert not any(isinstance(module, PackedExperts) for module in early.modules())
    ids = tokens(20)
    assert torch.equal(early(ids).logits, model(ids).logits)
    with pytest.raises(FovealError, match="float32 experts"):
        foveal.load(tmp_path / "model", weights="float32", experts="25%")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps the weights' regions")
def test_the_memory_is_given_back(reload):
    sizes = {"hidden_size": 192, "intermediate_size": 1024, "num_local_experts": 16}
    model = reload(tiny("granitemoe", **sizes), weights="rot8")
    model(tokens(20))
    gc.collect()
    before = psutil.Process().memory_info().rss
    traffic = offload_experts(model, "25%")
    model(tokens(20))
    assert before - psutil.Process().memory_info().rss > 2 * traffic.resident_bytes


def test_copies_share_the_budget_across_threads(model):
    ids = tokens(65)
    expected = stepwise(model, ids, STOPS)
    offload_experts(model, "25%", policy=EAGER)
    twin = copy.deepcopy(model)
    assert store_of(twin) is store_of(model)
    with ThreadPoolExecutor(2) as pool:
        for logits in pool.map(
            lambda x: torch.no_grad()(stepwise)(x, ids, STOPS), [model, twin] * 2
        ):
            assert torch.equal(logits, expected)
    with pytest.raises(FovealError, match="cannot be pickled"):
        pickle.dumps(model)


class Forecasting(LruPolicy):
    """Always prefetches a layer's first two experts."""

    def prefetch(self, layer, slots, costs):
        return Prefetch([e for e in (0, 1) if e not in slots.residents(layer)], below=1)


def prefetching(model):
    offload_experts(model, 9 * EXPERT)
    store = store_of(model)
    store.slots.policy = Forecasting(3, 7)
    return store


def test_prefetches_are_counted_and_their_thread_ends_with_the_model(reload):
    model, ids = reload(tiny("granitemoe", **MIXTURE), weights="rot8"), tokens(65)
    expected, before = stepwise(model, ids, STOPS), set(threading.enumerate())
    store = prefetching(model)
    assert torch.equal(stepwise(model, ids, STOPS), expected)
    store._job.result()
    assert {0, 1} <= store.slots.residents(0).keys()
    traffic, descriptor = store.traffic, store.layers[0].file.descriptor
    assert traffic.prefetches
    assert traffic.bytes_read == (traffic.misses + traffic.prefetches) * EXPERT
    (thread,) = set(threading.enumerate()) - before
    gone = weakref.ref(store)
    del model, store
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()
    assert gone() is None
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


def test_a_layer_waits_for_the_read_that_a_prefetch_has_begun(model, monkeypatch):
    ids = tokens(65)
    expected, store = stepwise(model, ids, STOPS), prefetching(model)
    read, observe, reading, overlaps = store._read, store.slots.policy.observe, [], []

    def slow_read(layer, slots, threads):
        if threading.current_thread() is not threading.main_thread():
            reading.append(layer)
            time.sleep(0.03)
            read(layer, slots, threads)
            reading.pop()
        else:
            read(layer, slots, threads)

    monkeypatch.setattr(store, "_read", slow_read)
    monkeypatch.setattr(
        store.slots.policy, "observe", lambda *call: (overlaps.extend(reading), observe(*call))
    )
    assert torch.equal(stepwise(model, ids, STOPS), expected)
    assert store.traffic.prefetches
    assert not overlaps


@contextmanager
def cut_short(descriptor):
    contents = os.pread(descriptor, 1 << 24, 0)
    os.ftruncate(descriptor, len(contents) // 2)
    yield "cut short"
    os.pwrite(descriptor, contents, 0)


@contextmanager
def unreadable(descriptor):
    kept, write_only = os.dup(descriptor), os.open(os.devnull, os.O_WRONLY)
    os.dup2(write_only, descriptor)
    yield "Bad file descriptor"
    os.dup2(kept, descriptor)
    os.close(kept)
    os.close(write_only)


@pytest.mark.parametrize("fault", [cut_short, unreadable])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_fault_is_an_error_and_passes(model, fault, hooked):
    if hooked:
        model.model.layers[0].register_forward_hook(lambda *_: None)
    ids = tokens(40)
    expected = stepwise(model, ids, [20, 40])
    store = prefetching(model)
    cache = model(ids[:, :20], use_cache=True).cache
    with fault(store.layers[0].file.descriptor) as cause:
        for work in (lambda: model(ids[:, 20:], cache=cache), model.state_dict):
            with pytest.raises(FovealError, match=f"temporary file of the experts.*{cause}"):
                work()
    assert torch.equal(stepwise(model, ids, [20, 40]), expected)
    if not hooked:  # A native call that fails adds nothing to its cache.
        assert torch.equal(model(ids[:, 20:], cache=cache).logits, expected[:, 20:])


def test_a_full_disk_leaves_the_model_as_it_was(model, monkeypatch, store):
    def write(descriptor, data):
        if os.fstat(descriptor).st_size > 10 * EXPERT:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data[:10_000])

    real, modules = os.write, list(model.modules())
    monkeypatch.setattr(os, "write", write)
    with pytest.raises(FovealError, match=r"No space left.*FOVEAL_CACHE_DIR"):
        offload_experts(model, "25%")
    assert list(model.modules()) == modules
    assert not list(store.parent.iterdir())


def test_budgets(model):
    for budget, count in {"25%": 5, "12.5 %": 2, "100KB": 4, "1GB": 21, 2 * EXPERT: 2}.items():
        assert offload_experts(model, budget).resident_bytes == count * EXPERT
    for budget in (0, EXPERT - 1, "1%", "1KB"):
        with pytest.raises(FovealError, match=f"at least {EXPERT:,} bytes"):
            offload_experts(model, budget)
    for budget in (0.25, -1, True, None, "101%", "-5%", "half"):
        with pytest.raises(FovealError, match="budget takes"):
            offload_experts(model, budget)


def test_mistakes_are_named(model, reload):
    with pytest.raises(FovealError, match="not 'lfu'"):
        offload_experts(model, "25%", policy="lfu")
    for other in (reload(tiny(), weights="rot8"), reload(tiny("granitemoe"))):
        with pytest.raises(FovealError, match="no packed experts"):
            offload_experts(other, "25%")
    for settings, cause in [
        ({"levels": 0}, "levels must be"),
        ({"demote": None}, "demote must be"),
        ({"threshold": 6}, "no score reaches 6"),
        ({"window": 4}, "window of 4"),
    ]:
        with pytest.raises(FovealError, match=cause):
            SpAc(**settings)


def test_the_estimator_by_hand():
    scores, demand = np.array([0, 0, 2, 2, 2, 2, 4, 5]), np.array([4, 5, 7, 6, 2, 1, 9, 0])
    assert update_scores(scores, demand, 9, RELEASE).tolist() == [0, 1, 3, 2, 2, 1, 5, 4]
    assert update_scores(np.array([5]), np.array([90]), 90, RELEASE).tolist() == [5]
    # Four tokens promote nothing unless they are scaled to nine: 4, 3 and 2 become 9, 6.75 and 4.5.
    scores, demand = np.array([0, 1, 0, 1]), np.array([4, 3, 2, 0])
    assert update_scores(scores, demand, 4, RELEASE).tolist() == [0, 1, 0, 0]
    assert update_scores(scores, demand, 4, SpAc()).tolist() == [1, 2, 0, 0]


def test_the_balancer_by_hand():
    absent, chance = np.array([9, 4, 2, 1]), np.array([0.1, 0.2, 0.5, 0.9])
    room = np.array([0, 8, 8, 8])
    # With a wait of 10 and work of 3, a read saves 6 at level 3, 2 at level 2 and -1 below.
    assert balance(absent, chance, room, Costs(wait=10, work=3, gap=100)) == 2
    assert balance(absent, chance, room, Costs(wait=10, work=1, gap=100)) == 1
    assert balance(absent, chance, room, Costs(wait=10, work=1, gap=15)) == 3
    assert balance(absent, chance, np.array([0, 0, 1, 8]), Costs(wait=10, work=1, gap=100)) == 3
    assert balance(absent, chance, room, Costs(wait=10, work=1, gap=5)) is None
    assert balance(absent, chance, room, Costs(wait=10, work=10, gap=100)) is None  # Page cache.
    assert balance(absent, chance, room, Costs()) is None


def test_the_balancer_learns_which_scores_are_worth_reading():
    policy = SpAcPolicy(SpAc(), 1, 4)
    slots = Slots(3, policy)
    for demand in [[0, 9, 9, 0]] * 6 + [[0, 6, 9, 0]]:
        policy.observe(0, np.array(demand), 9)
    assert policy.prefetch(0, slots, Costs(wait=10, work=5, gap=100)) == Prefetch([2, 1], 5)
    assert policy.prefetch(0, slots, Costs(wait=10, work=10, gap=100)) is None
    slots.fill(0, 0, 2)
    assert policy.prefetch(0, slots, Costs(wait=10, work=5, gap=100)) == Prefetch([1], 5)


def test_waves_by_hand():
    slots = Slots(3, LruPolicy(1, 8))
    assert run(slots, 0, [5, 6]) == [([5, 6], [5, 6])]
    # Experts 5 and 6 are pinned, so the others pass through the third slot.
    assert run(slots, 0, [0, 1, 5, 6, 7]) == [([0], [0]), ([1, 5, 6], [1]), ([7], [7])]
    slots = Slots(2, LruPolicy(1, 8))
    run(slots, 0, [5, 6])
    assert run(slots, 0, [0, 5, 6]) == [([0, 5], [0]), ([6], [6])]


def test_lru_survives_a_cycle_that_is_larger_than_memory():
    policy = LruPolicy(10, 4)
    slots, demand = Slots(30, policy), np.ones(4, np.int64)
    for _ in range(3):
        reads = 0
        for layer in range(10):
            policy.observe(layer, demand, 1)
            reads += sum(len(read) for _, read in run(slots, layer, range(4)))
    assert reads <= 14  # Of 40. Ten is the least possible, and one list for all layers reads all.


@pytest.mark.parametrize("settings", [SpAc(), RELEASE, EAGER])
@pytest.mark.parametrize("capacity", [1, 4, 13, 30])
def test_invariants_on_random_routes(settings, capacity):
    random, policy = np.random.default_rng(0), SpAcPolicy(settings, 3, 11)
    slots = Slots(capacity, policy)
    for step in range(150):
        layer, count = step % 3, int(random.choice([1, 4, 9, 40]))
        demand = random.binomial(count, 0.8 / np.arange(1, 12))
        needed, scores = np.flatnonzero(demand).tolist(), policy.scores.copy()
        policy.observe(layer, demand, count)
        assert np.abs(policy.scores - scores).max() <= 1
        assert 0 <= policy.scores.min() <= policy.scores.max() <= settings.levels
        held, ran = slots.residents(layer).keys() & needed, []
        for wave in slots.waves(layer, needed):
            assert len(set(wave.slots.values())) == len(wave.slots)
            assert len(held) == capacity or not held & wave.missing.keys()
            for expert, slot in wave.missing.items():
                slots.fill(slot, layer, expert)
            assert wave.slots.items() <= slots.residents(layer).items()
            assert sum(len(slots.residents(other)) for other in range(3)) <= capacity
            ran += wave.slots
        assert ran == needed
        taken = slots.victims(layer, capacity, below=2)
        assert not needed or not set(taken) & set(wave.slots.values())
        for other in range(3):
            evicted = [e for e, slot in slots.residents(other).items() if slot in taken]
            assert (policy.scores[other, evicted] < 2).all()
