"""Tells which tokens a grammar allows next, through llguidance."""

import re
from collections.abc import Collection
from functools import lru_cache
from itertools import groupby
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from foveal.errors import FovealError
from foveal.text.json_rule import json_rule
from foveal.text.messages import Json
from foveal.text.pieces import Cuts, control_pattern, encode_later_piece
from foveal.text.rules import OPTIONS
from foveal.text.spelling import Spelling
from foveal.text.tokenizer import Tokenizer

_KEPT_GRAMMARS = 16  # Agents and batches send the same one again and again.
_MAX_FORCED_BYTES = 256  # At a time, so that a step stays short.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_PENALTIES = np.where(_BITS, 0, -np.inf).astype(np.float32)  # For each byte of a mask.
# A verbose error quotes the answer. A row has some items for each tool or key that may come next.
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=20_000)


class GrammarError(FovealError):
    """A grammar cannot be compiled, or followed any further."""


class Vocabulary:
    """A model's tokens for llguidance. Building it takes about a second; any thread may use it.

    After the model's `size` tokens comes one for each byte, and then one that ends a text.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, markers: Collection[int]) -> None:
        self.size, self._tokenizer = size, tokenizer
        self.spellings = list(map(Spelling(tokenizer), range(size)))
        added = tokenizer.added_tokens
        self._controls = control_pattern(tokenizer, False, [added[t].text for t in markers])
        # llguidance keeps these out of all text. It takes the byte 0xFF for the sign of one.
        self._special = {*markers, *(token for token in added if added[token].is_special)}
        self._special |= {t for t, data in enumerate(self.spellings) if data[:1] in (b"", b"\xff")}
        self.atoms = np.array([*markers, *range(size, size + 255)])  # All text is made of these.
        tokens = [*self.spellings, *(bytes([byte]) for byte in range(255)), b""]
        special = [*(token for token in self._special if token < size), len(tokens) - 1]
        for token in special:
            tokens[token] = b"\xff<%d>" % token
        described = _Described(
            tokens=tokens, special_token_ids=special, eos_token_id=special[-1], bos_token_id=None
        )
        self._library = LLTokenizer(TokenizerWrapper(described))
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def grammar(self, source: str) -> "Grammar":
        return self._compiled(source)

    def encode(self, data: bytes) -> list[int]:
        """The tokens with which the model would write this text, or none if that is not known."""
        cuts = Cuts()
        pieces = cuts.split(cuts.protect(data.decode(errors="ignore"), self._controls))
        ids = [t for piece in pieces for t in encode_later_piece(self._tokenizer, piece)[0]]
        is_text = all(token < self.size and token not in self._special for token in ids)
        return ids if is_text and data.startswith(self.spell(ids)) else []

    def spell(self, ids: list[int]) -> bytes:
        return b"".join(self.spellings[token] for token in ids)

    def _compile(self, source: str) -> "Grammar":
        return Grammar(self, _matcher(self._library, source))


class Grammar:
    def __init__(self, vocabulary: Vocabulary, matcher: LLMatcher) -> None:
        self._vocabulary, self._matcher = vocabulary, matcher

    def start(self) -> "Matcher":
        return Matcher(self._vocabulary, self._matcher.deep_copy())


class Matcher:
    """Follows one answer."""

    def __init__(self, vocabulary: Vocabulary, matcher: LLMatcher) -> None:
        self._vocabulary, self._matcher = vocabulary, matcher
        self._bits: NDArray[np.uint8] | None = None

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def has_ended(self) -> bool:
        """Whether the answer is whole, and nothing can follow."""
        return self._matcher.is_stopped()

    def penalties(self) -> NDArray[np.float32]:
        """[vocab_size]: 0 for each token that may come next, and -inf for the others."""
        return _PENALTIES.take(self._mask(), axis=0).ravel()[: self._vocabulary.size]

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of these could come next, in a row."""
        return self._matcher.validate_tokens(tokens)

    def add(self, token: int) -> None:
        self._bits = None
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        size, atoms = self._vocabulary.size, self._forced_atoms()
        runs = [list(run) for _, run in groupby(atoms, key=lambda atom: atom < size)]
        tokens: list[int] = []
        for run in runs:
            if run[0] < size:
                tokens += run
                continue
            data = bytes(atom - size for atom in run)
            ids = self._vocabulary.encode(data)
            if run is runs[-1] or self._vocabulary.spell(ids) != data:
                return tokens + self._settled(tokens, ids, len(data))
            tokens += ids
        return tokens

    def _forced_atoms(self) -> list[int]:
        atoms, bits, found = self._vocabulary.atoms, self._mask(), list[int]()
        while len(found) < _MAX_FORCED_BYTES and not self.may_end:
            choices = atoms[(self._mask()[atoms >> 3] >> (atoms & 7) & 1).nonzero()]
            if len(choices) != 1:
                break
            found.append(int(choices[0]))
            self.add(found[-1])
        self._go_back(len(found), bits)
        return found

    def _settled(self, before: list[int], ids: list[int], length: int) -> list[int]:
        """Those of a forced text's tokens that no token for the text beyond could replace.

        After a key, for one, the space and the quote mark may belong to the value's first token.
        """
        spellings, bits, count = self._vocabulary.spellings, self._mask(), 0
        for token in before:
            self.add(token)
        for token in ids:
            rivals = np.unpackbits(self._mask(), count=len(spellings), bitorder="little").view(bool)
            if any(len(spellings[rival]) > length for rival in rivals.nonzero()[0]):
                break
            self.add(token)
            length, count = length - len(spellings[token]), count + 1
        self._go_back(len(before) + count, bits)
        return ids[:count]

    def _go_back(self, count: int, bits: NDArray[np.uint8]) -> None:
        if count:
            self._matcher.rollback(count)
            self._check()
        self._bits = bits

    def _mask(self) -> NDArray[np.uint8]:
        if self._bits is None:
            self._bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check()
        return self._bits

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = _cause(self._matcher.get_error())
            raise GrammarError(f"the answer cannot be held to its schema any further: {cause}")


def check_json_grammar(schema: Json) -> None:
    """It needs no `Vocabulary`, and so is quick."""
    _matcher(LLTokenizer("byte", slices=[]), f"{OPTIONS}\nstart: {json_rule(schema)}")


def _matcher(tokens: LLTokenizer, source: str) -> LLMatcher:
    matcher = LLMatcher(tokens, source, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # Some faults show only now.
    if matcher.is_error():
        raise GrammarError(_cause(matcher.get_error()))
    return matcher


class _Described(SimpleNamespace):
    def __call__(self, text: str | bytes) -> list[int]:
        """llguidance encodes only the text that it forces, which our grammars turn off."""
        return []


def _cause(error: str) -> str:
    """llguidance's message, without its place in a grammar that the user has never seen."""
    line = re.sub(r"^at \S+ |failed to compile JSON schema: ", "", error.partition("\n")[0])
    if line.startswith("NoExtension"):
        return "nothing is valid under it"
    return line.partition(". Enable '")[0].rstrip(":")[:200]
