"""Some documents, and the passages among them that bear on a question."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from foveal.documents.document import check_text
from foveal.documents.excerpt import Excerpt
from foveal.documents.sources import Source, read_documents
from foveal.documents.store import Store
from foveal.retrieval.selection import fill

if TYPE_CHECKING:
    from foveal.retrieval.ranking import Ranking

DEFAULT_BUDGET = 4000
DEFAULT_EMBEDDER = "ibm-granite/granite-embedding-small-english-r2"
_MAX_QUESTION = 20_000  # Characters. More would say nothing more of what is wanted.


class Library:
    """Reads its sources as `read_documents` does, and indexes them when first asked.

    cache: Foveal's folder. Without one, nothing is stored.
    embedder: a model's name or folder, or "none" to rank by words alone. By default it is
        `FOVEAL_EMBEDDER`, or else `DEFAULT_EMBEDDER`.
    """

    def __init__(
        self,
        sources: Iterable[Source | Literal[0]],
        *,
        encoding: str | None = None,
        exclude: str | Sequence[str] = (),
        pages: str | Sequence[str] | None = None,
        cache: Path | None = None,
        embedder: str | None = None,
        leave_out: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        self.documents = read_documents(
            sources, encoding, leave_out, exclude=exclude, pages=pages, cache=cache
        )
        name = embedder or os.environ.get("FOVEAL_EMBEDDER") or DEFAULT_EMBEDDER
        self._embedder, self._cache = None if name == "none" else name, cache
        self._ranking: Ranking | None = None
        self._lock = threading.Lock()

    def prepare(self) -> "Ranking":
        """Builds the index now, or finds it in the cache."""
        from foveal.retrieval.ranking import Ranking  # Documents that fit never need one.

        with self._lock:
            if self._ranking is None:
                with Store(self._cache) as store:
                    self._ranking = Ranking(self.documents, self._embedder, store)
            return self._ranking

    def choose(
        self,
        question: str,
        count_tokens: Callable[[str], int],
        budget: int = DEFAULT_BUDGET,
        earlier: Sequence[str] = (),
    ) -> list[Excerpt]:
        """The best passages whose sections fit the budget, best first, with neighbours joined.

        `earlier` has a chat's questions so far, oldest first.
        """
        check_text("the question", question)
        if not any(document.text.strip() for document in self.documents):
            return []
        ranking = self.prepare()
        order = ranking.order(question[:_MAX_QUESTION], [x[:_MAX_QUESTION] for x in earlier])
        return fill(((x, ranking.index.excerpt(x)) for x in order), count_tokens, budget)
