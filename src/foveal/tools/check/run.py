"""Measures what Foveal changes on one model and one text."""

import gc
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from foveal.documents.document import Document
from foveal.hf.enable import enable, status
from foveal.hf.engine.generation import settings_of
from foveal.hf.engine.model import TransformersModel
from foveal.hf.hooks.calls import Call
from foveal.hf.hooks.capture import capture
from foveal.hf.stop_tokens import complete_stop_tokens
from foveal.host.native import lib
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.opened import open_model
from foveal.ops.audit import Audit
from foveal.ops.index import KVIndex
from foveal.progress import Step
from foveal.tools.check.needles import find_all, fitted, plant
from foveal.tools.harness import Harness, warn_if_converted

POSITIONS = 1024  # How many are compared: all of a long text's logits would not fit in memory.


@dataclass(frozen=True)
class Drift:
    """How far next-token distributions lie from the unmodified model's. KL is in nats."""

    mean_kl: float
    p99_kl: float
    top1_agreement: float


@dataclass(frozen=True)
class Recall:
    depth: float
    dense: bool
    foveal: bool


@dataclass(frozen=True)
class Report:
    tokens: int
    positions: int
    baseline: str  # What the drifts are measured from, in words.
    index_unused: str | None  # Why the check did not exercise the index, if it did not.
    attention: Drift
    weights: Drift | None
    combined: Drift
    exact_fraction: float
    audit: Audit
    needles: list[Recall]


def drift(ours: Tensor, theirs: Tensor) -> Drift:
    """Compares logits, [positions, vocabulary]."""
    kl = []
    for a, b in zip(ours.split(64), theirs.split(64), strict=True):
        a, b = a.double().log_softmax(-1), b.double().log_softmax(-1)
        kl.append((b.exp() * (b - a)).where(b.exp() != 0, 0).sum(-1))
    each = torch.cat(kl).clamp(min=0)
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).double().mean()
    return Drift(float(each.mean()), float(each.quantile(0.99)), float(agreement))


def check(
    name: str,
    document: Document,
    *,
    weights: str,
    threshold: float,
    max_tokens: int | None = None,
) -> Report:
    """Prefills the whole text under each set-up, with one model in memory at a time.

    The last set-up is the model that `foveal ask` runs. A GGUF file has no original to compare
    with, so its baseline is its own weights, dequantised.
    """
    opened, checkpoint = open_model(name, weights), Checkpoint(name)
    warn_if_converted(opened)
    document, cut = fitted(document, opened.tokenizer, opened.context_length, max_tokens)
    if cut:
        warnings.warn(f"checking {cut}", stacklevel=1)
    ids, needles = plant(opened.tokenizer, document)
    for needle in needles:
        opened.check_prompt(needle.prompt)
    positions = np.linspace(0, len(ids) - 1, min(POSITIONS, len(ids))).round().astype(int)

    def harness_of(module: PreTrainedModel) -> Harness:
        return Harness(opened, TransformersModel(module), settings_of(module))

    def logits(label: str, harness: Harness) -> Tensor:
        """[positions, vocab_size]"""
        kept = []
        with Step(f"Reading with {label}", len(ids), "tokens", deepens=True) as step:
            for start, chunk in harness.logits(ids):
                stop = start + len(chunk)
                kept.append(chunk[positions[(positions >= start) & (positions < stop)] - start])
                step.update(stop)
        return torch.from_numpy(np.concatenate(kept))

    module = checkpoint.plain_model()
    if module.config.model_type == "gemma2":  # transformers' default attention leaves its cap out.
        module.set_attn_implementation("eager")
    complete_stop_tokens(module, checkpoint.tokenizer())
    harness = harness_of(module)
    expected = logits("the unmodified model", harness)
    dense_found = find_all(harness, needles)

    harness, audit = harness_of(enable(module, threshold=threshold)), Audit(threshold)
    reasons = [layer.reason for layer in status(module).layers]
    with nullcontext() if all(reasons) else capture(module, partial(_audit, audit)):
        attention = drift(logits("attention alone", harness), expected)
    del module, harness
    gc.collect()

    if weights == "float32":
        weights_drift, harness = None, Harness(opened, *opened.load(threshold))
    else:
        harness = Harness(opened, *opened.load(0))
        weights_drift = drift(logits("weights alone", harness), expected)
        # Neither branch rounds the weights again, which for int4 would take minutes.
        if isinstance(harness.model, TransformersModel):
            harness = harness_of(enable(harness.model.module, threshold=threshold))
        else:
            del harness
            gc.collect()
            opened = open_model(name, weights)  # Finds the model that was just prepared.
            harness = Harness(opened, *opened.load(threshold))
    combined = drift(logits("both", harness), expected)
    found, stats = find_all(harness, needles), harness.model.stats
    return Report(
        tokens=len(ids),
        positions=len(positions),
        baseline="the file's weights in float32" if checkpoint.is_gguf else "the float32 model",
        index_unused=_why_unused(len(ids), threshold, reasons),
        attention=attention,
        weights=weights_drift,
        combined=combined,
        exact_fraction=stats.exact / stats.visible if stats.visible else 1.0,
        audit=audit,
        needles=[
            Recall(n.depth, *pair) for n, *pair in zip(needles, dense_found, found, strict=True)
        ],
    )


def _audit(audit: Audit, call: Call) -> None:
    if isinstance(call.memory, KVIndex):
        audit.observe(call.query, call.memory, call.scale, call.output, call.softcap, call.sinks)


def _why_unused(tokens: int, threshold: float, reasons: list[str | None]) -> str | None:
    if all(reasons):
        return "the index can serve no layer of this model"
    if threshold == 0:
        return "the threshold is 0"
    if tokens <= lib.DENSE_BEFORE:
        return f"the text is too short; the first {lib.DENSE_BEFORE} tokens are attended densely"
    return None
