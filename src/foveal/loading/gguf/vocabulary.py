"""Builds a GGUF's tokenizer, of any of three kinds of BPE, with its chat templates."""

from collections import Counter
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import TokenizersBackend

from foveal.errors import FovealError
from foveal.loading.gguf.architectures import Architecture
from foveal.loading.gguf.contents import Contents
from foveal.loading.gguf.metadata import Metadata
from foveal.loading.gguf.splitting import SPLITTING_RULES

_KINDS = ("gpt2", "llama", "gemma4")
_SPACE = "\u2581"  # How SentencePiece writes a space.
_MAX_PIECE = 512  # SentencePiece's own limit. Finding merges takes time in the square of a length.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # Ours, and the file's.
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # Unless the file says.
# The converter keeps one of a checkpoint's end tokens, so llama.cpp knows the others by their text.
_END_TEXTS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")
_NOT_MARKERS = ("<unk>", "<s>", "<|endoftext|>")
_HARMLESS = (
    *("ggml.*_token_id", "ggml.*_token_ids"),  # `special_ids` reads those that matter.
    "ggml.suppress_tokens",  # The generation config takes them.
    *("ggml.token_type_count", "ggml.clean_spaces", "chat_templates"),
    # Each kind of tokenizer ignores those of these that belong to the other.
    *("ggml.pre", "ggml.scores", "ggml.merges"),
)
# Ollama's converter writes "add_..._token" for every role, and "sep" as "seperator".
_NEVER_ADDED = ("sep", "seperator", "unknown", "padding", "cls", "mask")
_OFF = (
    *(f"add_{role}_token" for role in _NEVER_ADDED),
    *("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"),
)


def build_tokenizer(contents: Contents, architecture: Architecture) -> TokenizersBackend:
    """Refuses every key of the tokenizer that it does not apply."""
    keys = contents.keys("tokenizer.")
    kind = keys.get("ggml.model", str)
    if kind not in _KINDS:
        known = ", ".join(_KINDS)
        raise FovealError(f"the tokenizer model {kind!r} is unknown; Foveal reads {known}")
    vocabulary = _Vocabulary(keys)
    named = vocabulary.named()
    if kind == "llama":
        backend, add_bos = _sentencepiece(keys, vocabulary, named.get("unk")), True
    elif kind == "gemma4":
        keys.expect("ggml.add_space_prefix", False)
        backend, add_bos = _of_characters(vocabulary, vocabulary.merges(), named.get("unk")), True
    else:
        backend, add_bos = _byte_level(keys, vocabulary, architecture)
    backend.add_tokens(vocabulary.added_tokens(architecture))

    ends = {"bos": keys.get("ggml.add_bos_token", bool, add_bos)}
    ends["eos"] = keys.get("ggml.add_eos_token", bool, False)
    backend.post_processor = _post_processor(ends, named, vocabulary)
    bos = named["bos"] if ends["bos"] else None
    templates = {
        key.partition(".")[2] or "default": _with_bos(keys.get(key, str), bos)
        for key in keys.keys_under("chat_template")
        if key != "chat_templates"
    }
    for key in _OFF:
        keys.expect(f"ggml.{key}", False)
    keys.refuse_unread(*_HARMLESS)
    return TokenizersBackend(
        tokenizer_object=backend,
        chat_template=templates["default"] if list(templates) == ["default"] else templates or None,
        **{f"{role}_token": text for role, text in named.items()},
    )


def special_ids(contents: Contents, architecture: Architecture) -> dict[str, Any]:
    """As a config names them. `eos_token_id` lists every token that ends an answer."""
    keys = contents.keys("tokenizer.")
    if "ggml.tokens" not in keys:  # Such a model can still be given token ids.
        return {}
    vocabulary = _Vocabulary(keys)
    ids = {role: vocabulary.ids[text] for role, text in vocabulary.named().items()}
    stops = [ids.get("eos", -1), *(keys.get(f"ggml.{x}_token_id", int, -1) for x in ("eot", "eom"))]
    if "ggml.eos_token_ids" in keys:  # Ollama's converter keeps them all.
        stops += map(int, keys.numbers("ggml.eos_token_ids"))
    added = (token.content for token in vocabulary.added_tokens(architecture))
    stops += [vocabulary.ids[x] for x in added if x in (*_END_TEXTS, *architecture.end_tokens)]
    stops = [token for token in dict.fromkeys(stops) if 0 <= token < len(vocabulary.ids)]
    return {"bos_token_id": ids.get("bos"), "eos_token_id": stops or None}


class _Vocabulary:
    def __init__(self, keys: Metadata) -> None:
        self._keys = keys
        self.texts = keys.strings("ggml.tokens")
        self.types = keys.numbers("ggml.token_type", len(self.texts))
        if unknown := set(self.types) - set(TokenType):
            raise keys.refusal("ggml.token_type", f"holds the unknown type {min(unknown)}")
        # Unused tokens at the end only pad the vocabulary to the embedding's size.
        size = len(self.texts)
        while size and self.types[size - 1] == TokenType.UNUSED:
            size -= 1
        self.ids = {text: token for token, text in enumerate(self.texts[:size])}
        if len(self.ids) < size:
            [(text, _)] = Counter(self.texts[:size]).most_common(1)
            raise keys.refusal("ggml.tokens", f"holds {text!r} more than once")

    def named(self) -> dict[str, str]:
        """The text of the token in each role, such as "bos"."""
        defaults = _SENTENCEPIECE_IDS if self._keys.get("ggml.model", str) == "llama" else {}
        named = {}
        for role, name in _ROLES.items():
            key = f"ggml.{name}_token_id"
            token = self._keys.get(key, int, defaults.get(name, -1))
            if 0 <= token < len(self.ids):
                named[role] = self.texts[token]
            elif role in ("bos", "eos") and token not in (-1, 2**32 - 1):  # Those mean none.
                raise self._keys.refusal(key, f"is {token:,}, which is not a token")
        return named

    def merges(self) -> list[tuple[str, str]]:
        pairs = []
        for merge in self._keys.strings("ggml.merges"):
            left, _, right = merge.partition(" ")
            if not (left in self.ids and right in self.ids and left + right in self.ids):
                raise self._keys.refusal(
                    "ggml.merges", f"holds {merge!r}, whose tokens do not exist"
                )
            pairs.append((left, right))
        return pairs

    def added_tokens(self, architecture: Architecture) -> list[AddedToken]:
        """The tokens that are matched whole, before the text is cut into words."""
        is_special = {
            TokenType.CONTROL: True,
            TokenType.UNKNOWN: True,
            TokenType.USER_DEFINED: False,
        }
        strips = architecture.markers_strip and self._keys.get("ggml.model", str) == "llama"
        return [
            AddedToken(
                text,
                special=is_special[kind] or text in architecture.control_tokens,
                normalized=False,
                rstrip=strips and text not in _NOT_MARKERS,
            )
            for text, kind in zip(self.texts, self.types, strict=True)
            if kind in is_special
        ]


def _byte_level(
    keys: Metadata, vocabulary: _Vocabulary, architecture: Architecture
) -> tuple[Tokenizer, bool]:
    """Returns the tokenizer, and whether its kind starts a text with BOS."""
    name = keys.get("ggml.pre", str, "default")  # Early files name none.
    if (rule := architecture.splitting.get(name, SPLITTING_RULES.get(name))) is None:
        raise FovealError(
            f"the splitting rule {name!r} (tokenizer.ggml.pre) is not one that Foveal knows "
            f"({', '.join(SPLITTING_RULES)}); give the original transformers model"
        )
    backend = Tokenizer(BPE(vocabulary.ids, vocabulary.merges(), ignore_merges=rule.whole_words))
    if keys.get("ggml.normalizer.nfc", bool, rule.nfc):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    keys.expect("ggml.add_space_prefix", False)
    return backend, rule.add_bos


def _of_characters(
    vocabulary: _Vocabulary, merges: list[tuple[str, str]], unknown: str | None
) -> Tokenizer:
    """BPE over a whole text, which takes to bytes only for characters that it lacks."""
    model = BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    backend.decoder = _decoder()
    return backend


def _decoder(*last: decoders.Decoder) -> decoders.Decoder:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, *last])


def _sentencepiece(keys: Metadata, vocabulary: _Vocabulary, unknown: str | None) -> Tokenizer:
    merges = _merges_by_score(vocabulary, keys.numbers("ggml.scores", len(vocabulary.texts)))
    backend = _of_characters(vocabulary, merges, unknown)
    default = "always" if keys.get("ggml.add_space_prefix", bool, True) else "never"
    scheme = keys.get("ggml.metaspace.prepend_scheme", str, default)
    if scheme not in ("always", "first", "never"):
        raise keys.refusal("ggml.metaspace.prepend_scheme", f"names the unknown scheme {scheme!r}")
    if scheme != "never":
        # SentencePiece puts a space before a text even if it starts with one, which the first step
        # does. The second adds one after a control token, unless the chat template has written it.
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(" ", "first", split=False),
                pre_tokenizers.Metaspace(_SPACE, scheme, split=False),
            ]
        )
        backend.decoder = _decoder(decoders.Strip(" ", left=1))
    return backend


def _merges_by_score(vocabulary: _Vocabulary, scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, the best-scored piece first."""
    ids = {
        x: token
        for x, token in vocabulary.ids.items()
        if vocabulary.types[token] == TokenType.NORMAL
    }
    if len(max(ids, key=len, default="")) > _MAX_PIECE:
        raise FovealError(f"the vocabulary has a piece of more than {_MAX_PIECE} characters")
    # Without a checkpoint's tokenizer.model, the converter gives all pieces one score. Their ids
    # then give the order, except that Llama and Mistral join runs of spaces last.
    ranked = sorted(ids, key=lambda piece: (-scores[ids[piece]], not piece.strip(_SPACE)))
    return [
        (piece[:cut], piece[cut:])
        for piece in ranked
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]


def _with_bos(template: str, bos: str | None) -> str:
    """llama.cpp adds BOS to a chat itself, so some exporters take it out of the template."""
    if not template or bos is None or "bos_token" in template or bos in template:
        return template
    return "{{ bos_token }}" + template


def _post_processor(
    ends: dict[str, bool], named: dict[str, str], vocabulary: _Vocabulary
) -> TemplateProcessing:
    """`ends` tells, for "bos" and "eos", whether every text gets that token."""
    added = [role for role, is_added in ends.items() if is_added]
    if missing := [role for role in added if role not in named]:
        raise FovealError(f"the key 'tokenizer.ggml.{missing[0]}_token_id' is missing")
    single = [part for part in ("bos", "$A", "eos") if part in ("$A", *added)]
    return TemplateProcessing(
        single=single,
        pair=single + [f"{part.replace('$A', '$B')}:1" for part in single],
        special_tokens=[
            {"id": role, "ids": [vocabulary.ids[named[role]]], "tokens": [named[role]]}
            for role in added
        ],
    )
