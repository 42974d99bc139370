"""A text's meaning as a vector of length one.

Each text is encoded alone on one thread, so no bit of its result depends on the others.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
from threadpoolctl import threadpool_limits
from tokenizers import Tokenizer

from foveal.documents.store import Store
from foveal.errors import FovealError
from foveal.host.digest import digest
from foveal.host.native import lib
from foveal.host.parallel import for_each
from foveal.retrieval.encoders.bert import Bert
from foveal.retrieval.encoders.fetching import fetch
from foveal.retrieval.encoders.modernbert import ModernBert
from foveal.retrieval.encoders.parts import Floats, Tensors

T = TypeVar("T")

_FAMILIES: dict[str, type[Bert | ModernBert]] = {
    "bert": Bert,
    "roberta": Bert,
    "xlm-roberta": Bert,
    "modernbert": ModernBert,
}
_FILES = "config.json", "1_Pooling/config.json", "tokenizer.json", "model.safetensors"
_MAX_TOKENS = 512


class Embedder:
    """A model in the layout of sentence-transformers, by its name on the Hub or its folder."""

    def __init__(self, name: str, store: Store) -> None:
        folder = fetch(name, _FILES, store)
        config, pooling = (json.loads((folder / file).read_bytes()) for file in _FILES[:2])
        family = _FAMILIES.get(config.get("model_type"))
        is_relative = config.get("position_embedding_type", "absolute") != "absolute"
        activation = config.get("hidden_activation", config.get("hidden_act"))
        if not family or activation != "gelu" or (family is Bert and is_relative):
            raise FovealError("it is no plain BERT, RoBERTa, XLM-RoBERTa or ModernBERT")
        self._takes_first = bool(pooling.get("pooling_mode_cls_token"))
        if not self._takes_first and not pooling.get("pooling_mode_mean_tokens"):
            raise FovealError("its vector is neither its first token's nor the mean")
        tensors = Tensors(folder / "model.safetensors")
        self._model = _on_this_thread(lambda: family(config, tensors))
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a document is text.
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(min(self._model.max_tokens, _MAX_TOKENS))
        # E5's models were trained with these, which only their cards say.
        is_e5 = re.search(r"\be5\b", Path(name).name)
        self._prefixes = ("query: ", "passage: ") if is_e5 else ("", "")
        files = [(folder / file).stat() for file in _FILES]
        self.fingerprint = digest([str(folder), [(x.st_size, x.st_mtime_ns) for x in files]])
        self.width = len(self.question("?"))

    def question(self, text: str) -> Floats:
        return self._vector(self._prefixes[0] + text)

    def passage(self, text: str) -> Floats:
        return self._vector(self._prefixes[1] + text)

    def _vector(self, text: str) -> Floats:
        ids = self._tokenizer.encode(text).ids
        wanted = 1 if self._takes_first else len(ids)
        vector: Floats = _on_this_thread(lambda: self._model(ids, wanted)).mean(0)
        return vector / np.linalg.norm(vector)


def in_parallel(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Gives each thread whole texts, which are too small for NumPy's own threads to share."""
    with threadpool_limits(1, "blas"):
        for_each(work, items)


def _on_this_thread(work: Callable[[], T]) -> T:
    return cast(T, lib.call_on_pool(1, work))
