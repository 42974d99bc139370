"""Granite with part of its experts in memory, under each policy. Linux only.

time    tokens a second, hit rate and bytes read; it also records the router's choices
replay  those choices through other policies and the offline optimum, without the model
memory  resident and peak memory, offloading after loading or, with --early, during it
"""

import argparse
import copy
import heapq
import os
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import psutil
import torch
from common import FOLDER, GRANITE
from torch import Tensor
from transformers import AutoTokenizer

import foveal
from foveal.hf.packed.experts import Offload, move_experts
from foveal.memory.experts import LruPolicy, SpAc, SpAcPolicy, offload_experts, offload_plan
from foveal.ops.experts.slots import Integers, Policy, Slots
from foveal.system import peak_memory

PROMPTS = {
    "quoting": "Copy out this text exactly:\n\n" + " ".join(topics["pass"].split()[9:50]),
    "free": "Explain why the sky is blue.",
}
RELEASE = SpAc(window=None, threshold=1)
TRACES = FOLDER / "expert-traces.pickle"

Trace = list[tuple[int, Integers, int]]  # Each layer of each call, its demand, and the tokens.


@dataclass
class Script:
    """The calls that `generate` made, so that rivals can take turns at each."""

    calls: list[tuple[int, Tensor]]  # The cache's length, and the new ids.
    length: int  # Of the prompt and the answer.

    @property
    def tokens(self) -> int:
        """Those that the calls after the prompt's produced."""
        return self.length - self.calls[1][0] - 1


class RecordingLru(LruPolicy):
    def __init__(self, trace: Trace, layers: int, experts: int) -> None:
        super().__init__(layers, experts)
        self.trace = trace

    def observe(self, layer: int, demand: Integers, tokens: int) -> None:
        self.trace.append((layer, demand, tokens))
        super().observe(layer, demand, tokens)


class GlobalLru(LruPolicy):
    def observe(self, layer: int, demand: Integers, tokens: int) -> None:
        self.worth[layer, demand > 0] = self.worth.max() + 1


class FadingLfu(LruPolicy):
    def observe(self, layer: int, demand: Integers, tokens: int) -> None:
        self.worth[layer] = 0.9 * self.worth[layer] + demand / tokens


def write_script(model: Any, ids: Tensor, drafts: int, tokens: int) -> Script:
    calls = []

    def note(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        calls.append((kwargs["cache"].get_seq_length(), kwargs["input_ids"]))

    with model.register_forward_pre_hook(note, with_kwargs=True):
        out = model.generate(
            ids, max_new_tokens=tokens, do_sample=False, prompt_lookup_num_tokens=drafts or None
        )
    return Script(calls, out.shape[1])


def race(
    label: str, script: Script, resident: Any, plans: dict[str, tuple[Any, Offload]], cold: bool
) -> None:
    stores = {name: move_experts(model, plan) for name, (model, plan) in plans.items()}
    models = {"resident": resident} | {name: model for name, (model, _) in plans.items()}
    caches = {name: foveal.Cache(model) for name, model in models.items()}
    seconds = dict.fromkeys(models, 0.0)
    for number, (length, ids) in enumerate(script.calls):
        logits = []
        for name, model in models.items():
            caches[name].crop(length - caches[name].get_seq_length())
            if cold and number and name in stores:
                descriptor = stores[name].layers[0].file.descriptor
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            start = time.perf_counter()
            logits.append(model(ids, cache=caches[name], logits_to_keep=9).logits)
            seconds[name] += time.perf_counter() - start
        assert all(torch.equal(own, logits[0]) for own in logits)
        if number == 0:
            prefill, seconds = seconds, dict.fromkeys(models, 0.0)
            for traffic in (store.traffic for store in stores.values()):
                traffic.hits = traffic.misses = traffic.prefetches = traffic.bytes_read = 0
    print(f"{label}: {script.tokens} tokens in {len(script.calls) - 1} calls")
    for name in models:
        line = f"  {name:9}{script.tokens / seconds[name]:6.1f} tokens/s"
        line += f", prompt of {script.calls[0][1].shape[1]} in {prefill[name]:.2f} s"
        if name in stores:
            traffic = stores[name].traffic
            line += f", {traffic.hit_rate:.1%} hits, {traffic.prefetches} prefetches"
            line += f", {traffic.bytes_read / script.tokens / 1e6:.0f} MB a token"
        print(line, flush=True)


def time_policies(source: str, tokens: int, cold_tokens: int) -> None:
    tokenizer, resident = AutoTokenizer.from_pretrained(source), foveal.load(source)
    # The copies share one file, and the resident model's other weights.
    shared = {id(buffer): buffer for buffer in resident.buffers()}
    first = copy.deepcopy(resident, dict(shared))
    os.fsync(move_experts(first, offload_plan("25%")).layers[0].file.descriptor)
    second, third = (copy.deepcopy(first, dict(shared)) for _ in range(2))
    traces = {}
    for cold, count in ((False, tokens), (True, cold_tokens)):
        for name, prompt in PROMPTS.items():
            chat = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            ).input_ids
            for drafts in (0, 8):
                script = write_script(resident, ids, drafts, count)
                for budget in ("25%",) if cold else ("25%", "50%"):
                    trace: Trace = []
                    plans = {
                        "lru": (first, Offload(budget, partial(RecordingLru, trace))),
                        "spac": (second, offload_plan(budget, SpAc())),
                    }
                    if drafts:
                        plans["release"] = third, offload_plan(budget, RELEASE)
                    label = f"{name}, {drafts} drafts"
                    state = "cold" if cold else "warm"
                    race(f"{state}, {label}, {budget}", script, resident, plans, cold)
                    traces.setdefault(label, trace)
        FOLDER.mkdir(parents=True, exist_ok=True)
        TRACES.write_bytes(pickle.dumps(traces))


def replay(trace: Trace, layers: int, capacity: int, policy: Policy) -> float:
    """The hit rate after the prompt, without prefetching."""
    slots, hits = Slots(capacity, policy), []
    for step, (layer, demand, tokens) in enumerate(trace):
        policy.observe(layer, demand, tokens)
        for wave in slots.waves(layer, np.flatnonzero(demand).tolist()):
            for expert, slot in wave.missing.items():
                slots.fill(slot, layer, expert)
            if step >= layers:
                hits += [expert not in wave.missing for expert in wave.slots]
    return float(np.mean(hits))


def optimum(trace: Trace, layers: int, capacity: int) -> float:
    """Belady's rule: evict the expert whose next use is farthest off."""
    uses = [(i, (layer, e)) for i, (layer, d, _) in enumerate(trace) for e in np.flatnonzero(d)]
    following, upcoming = [0] * len(uses), {}
    for at, (_, key) in reversed(list(enumerate(uses))):
        following[at], upcoming[key] = upcoming.get(key, len(uses)), at
    held, heap, hits = set(), [], []
    for (step, key), then in zip(uses, following, strict=True):
        if step >= layers:
            hits.append(key in held)
        if key not in held and len(held) == capacity:
            held.remove(heapq.heappop(heap)[1])  # Outdated entries lie in the past, so never lead.
        held.add(key)
        heapq.heappush(heap, (-then, key))
    return float(np.mean(hits))


def replay_policies() -> None:
    policies: dict[str, Callable[[int, int], Policy]] = {
        "global lru": GlobalLru,
        "lru": LruPolicy,
        "lfu": FadingLfu,
        "spac": partial(SpAcPolicy, SpAc()),
        "release": partial(SpAcPolicy, RELEASE),
    }
    for label, trace in pickle.loads(TRACES.read_bytes()).items():
        layers, experts = trace[-1][0] + 1, len(trace[-1][1])
        for share in (0.25, 0.5):
            capacity = int(share * layers * experts)
            rates = {
                k: replay(trace, layers, capacity, new(layers, experts))
                for k, new in policies.items()
            }
            rates["optimum"] = optimum(trace, layers, capacity)
            print(f"{label}, {share:.0%}:", ", ".join(f"{k} {x:.1%}" for k, x in rates.items()))


def measure_memory(source: str, early: bool) -> None:
    def report(stage: str) -> None:
        model(torch.arange(100, 164)[None])  # Enough tokens to fill every slot.
        now = psutil.Process().memory_info().rss
        print(f"{stage}: {(now - base) / 1e6:.0f} MB, peak {(peak_memory() - base) / 1e6:.0f} MB")

    base = psutil.Process().memory_info().rss
    model = foveal.load(source, experts="25%" if early else None)
    report("loaded at 25%" if early else "all resident")
    for budget in ("50%",) if early else ("25%", "50%"):
        offload_experts(model, budget)
        report(f"then {budget}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("time", "replay", "memory"))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--cold-tokens", type=int, default=16)
    parser.add_argument("--early", action="store_true")
    options = parser.parse_args()
    with torch.no_grad():
        if options.what == "time":
            time_policies(options.model, options.tokens, options.cold_tokens)
        elif options.what == "replay":
            replay_policies()
        else:
            measure_memory(options.model, options.early)
