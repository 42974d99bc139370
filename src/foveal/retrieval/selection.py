"""Filling a budget of tokens with ranked passages."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

from foveal.documents.excerpt import Excerpt, section

_MAX_MISSES = 8  # Passages that no longer fit, after which no shorter one is looked for.
_MIN_CHARACTERS = 40  # Less of a passage than this tells nothing.


def in_turns(rankings: Sequence[Iterable[int]]) -> Iterator[int]:
    """The first of each ranking, then the second of each, and so on, with no repeats."""
    seen: set[int | None] = {None}
    for numbers in zip_longest(*rankings):
        for number in numbers:
            if number not in seen:
                seen.add(number)
                yield number


def fill(
    ranked: Iterable[tuple[int, Excerpt]], count_tokens: Callable[[str], int], budget: int
) -> list[Excerpt]:
    """Takes passages with their numbers, best first. The sections of the result fit the budget."""
    chosen, left, misses = dict[int, Excerpt](), budget, list[Excerpt]()
    for number, passage in ranked:
        # A neighbour's heading serves this passage too.
        is_joined = any(_joins(chosen.get(number + step), passage) for step in (-1, 1))
        cost = count_tokens(f"\n\n{passage.text}" if is_joined else section(passage))
        if cost <= left:
            chosen[number], left = passage, left - cost
        else:
            misses.append(passage)
            if len(misses) == _MAX_MISSES:
                break
    # Tokens do not quite add up across a joint, so the whole is counted again.
    while chosen:
        excerpts = _merged(chosen)
        if (excess := sum(count_tokens(section(x)) for x in excerpts) - budget) <= 0:
            return excerpts
        while chosen and excess > 0:
            excess -= count_tokens(chosen.popitem()[1].text)
    return _start_of(misses[0], count_tokens, budget) if misses else []


def _joins(one: Excerpt | None, other: Excerpt) -> bool:
    """Pages stay apart, so that each is named above its text."""
    return one is not None and one.document is other.document and one.page == other.page


def _merged(chosen: Mapping[int, Excerpt]) -> list[Excerpt]:
    """Runs of neighbours, each in the place of its best passage."""
    runs: list[list[int]] = []
    for number in sorted(chosen):
        before = chosen.get(number - 1)
        if before and before.stop <= chosen[number].start and _joins(before, chosen[number]):
            runs[-1].append(number)
        else:
            runs.append([number])
    rank = {number: place for place, number in enumerate(chosen)}
    runs.sort(key=lambda run: min(rank[number] for number in run))
    ends = [(chosen[run[0]], chosen[run[-1]]) for run in runs]
    return [Excerpt(first.document, first.start, last.stop) for first, last in ends]


def _start_of(passage: Excerpt, count_tokens: Callable[[str], int], budget: int) -> list[Excerpt]:
    """For a budget that holds no whole passage."""
    size = passage.stop - passage.start
    while (size := size * 3 // 4) >= _MIN_CHARACTERS:
        start = Excerpt(passage.document, passage.start, passage.start + size)
        if count_tokens(section(start)) <= budget:
            return [start]
    return []
