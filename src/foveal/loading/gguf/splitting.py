"""The rules that cut text into words before byte-level BPE. A GGUF holds only a rule's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SplittingRule:
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    nfc: bool = False  # Whether the text is first put in Unicode's composed form.
    whole_words: bool = False  # Whether a word that is in the vocabulary skips the merges.
    add_bos: bool = False  # Unless the file says.


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # The space or mark that a word may start with.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _gpt4(number: str, letters: str = r"\p{L}") -> str:
    marks = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+|{number}|{marks}|\s*[\r\n]+|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    """Also cuts where a capital follows a small letter."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"


_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    r"\p{N}",
)

_RULES = {
    ("gpt-2",): SplittingRule((_GPT2,)),
    ("smollm", "refact", "starcoder"): SplittingRule((r"\p{N}", _GPT2)),
    ("dbrx", "smaug-bpe"): SplittingRule((_gpt4(r"\p{N}{1,3}"),)),
    ("llama-bpe", "llama3", "llama-v3", "lfm2"): SplittingRule(
        (_gpt4(r"\p{N}{1,3}"),), whole_words=True, add_bos=True
    ),
    ("qwen2", "deepseek-r1-qwen"): SplittingRule((_gpt4(r"\p{N}"),), nfc=True),
    ("qwen35",): SplittingRule((_gpt4(r"\p{N}", r"\p{L}\p{M}"),), nfc=True),
    ("tekken", "pixtral"): SplittingRule((_by_case(r"\p{N}"),), whole_words=True, add_bos=True),
    ("gpt-4o",): SplittingRule(
        (_by_case(r"\p{N}{1,3}", f"(?i:{_CONTRACTION})?"),), whole_words=True
    ),
    ("deepseek-coder",): SplittingRule(_DEEPSEEK_CODER),
}

# By `tokenizer.ggml.pre`.
SPLITTING_RULES = {name: rule for names, rule in _RULES.items() for name in names}
