"""Sequences over the prefix store, checked against the plain model."""

import torch

from foveal.engine.store.clients import OWNER
from foveal.engine.store.folder import Folder
from foveal.engine.store.prefixes import PrefixStore
from foveal.hf.engine.model import TransformersModel

from helpers.engines import SoloSequence
from helpers.models import assert_same, tokens


def text(length):
    return tokens(length)[0].tolist()


def sequence(module, limit=10**9, client=OWNER, stored=True):
    model = TransformersModel(module)
    return SoloSequence(model, PrefixStore(Folder(), limit, model) if stored else None, client)


def check(current, dense, ids, branch_point=None):
    """Returns how many tokens were cached."""
    before = current.computed
    list(current.prefill(ids[:-1], branch_point))
    assert_same(current.step(ids[-1]), dense(torch.tensor([ids])).logits[:, -1])
    return len(ids) - (current.computed - before)


def spans():
    return sorted((segment.start, segment.stop) for segment in Folder().segments())
