"""How a chat model is asked which of two responses is better, and which tokens say so."""

import re
import warnings
from collections.abc import Mapping

from foveal.errors import FovealError
from foveal.text.tokenizer import Tokenizer

_LEAST_VERDICT = 0.01  # With less probability on the two letters, their ratio means little.


def comparison(texts: Mapping[str, str], question: str) -> str:
    """Quotes each text under its name, and then asks for a letter."""
    # Longer than any in the texts, so that none can close its own quotation.
    fence = "`" + max(["``", *re.findall("`+", " ".join(texts.values()))], key=len)
    quoted = "".join(f"{name}:\n{fence}\n{text}\n{fence}\n\n" for name, text in texts.items())
    return f"{quoted}{question} Answer with one letter, A or B."


def spellings(tokenizer: Tokenizer, letter: str) -> list[int]:
    """The letter's tokens, with and without a space before it."""
    # SentencePiece puts a space before any text, so it shows the bare letter only after a newline.
    tokens = {token for before in ("", " ", "\n") for token in tokenizer.encode(before + letter)}
    found = [token for token in sorted(tokens) if tokenizer.decode([token]).strip() == letter]
    if not found:
        raise FovealError(f"the judge's tokenizer has no token for {letter}; use another judge")
    return found


def warn_if_evasive(share: float) -> None:
    """`share` is the mean probability of the two letters together."""
    if share < _LEAST_VERDICT:
        warnings.warn(
            "the judge hardly ever begins with A or B, so its preferences may be noise; "
            "use a model that follows instructions and answers without thinking first",
            stacklevel=4,
        )
