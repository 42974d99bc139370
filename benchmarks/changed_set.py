"""Counts the tokens that are read again after files are added, removed, edited or reordered.

The counts depend on a model's tokenizer and its kinds of cache, and not on its weights. So the
models are small random ones with SmolLM2's tokenizer: a Llama, and an LFM2, which forgets.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from common import SMOL
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import foveal
from foveal.engine.sample import reference_text

FAMILIES = {"llama": {}, "lfm2": {"layer_types": ["conv", "full_attention"]}}
# From the files abcd. A capital is that file with its last sentence changed.
CHANGES = {
    "Nothing": "abcd",
    "Add a last file": "abcde",
    "Add a first file": "eabcd",
    "Remove the last": "abc",
    "Remove the second": "acd",
    "Edit the end of the third": "abCd",
    "Reverse": "dcba",
}


def save_model(family: str, folder: Path) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32768}
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes, **FAMILIES[family])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def document(letter: str, characters: int) -> foveal.Document:
    start = (ord(letter.lower()) - ord("a")) * characters
    ending = " It was changed." if letter.isupper() else " It is as it was."
    text = reference_text()[start : start + characters] + ending
    return foveal.Document(f"{letter.lower()}.txt", text)


def read_again(model: Path, store: Path, letters: str, characters: int, **options: bool) -> str:
    """By a new session with a model of its own, which has only the store to go by."""
    documents = [document(letter, characters) for letter in letters]
    session = foveal.Session(model, documents, cache=store, **options)
    answer = session.ask(f"What is in {letters}?", max_new_tokens=1)
    return f"{answer.prompt_tokens - answer.cached_tokens:,} of {answer.prompt_tokens:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--characters", type=int, default=5000, help="of each file")
    parser.add_argument("--any-order", action="store_true")
    args = parser.parse_args()
    options = {"any_order": True} if args.any_order else {}
    print("| Change |", " | ".join(FAMILIES), "|")
    with tempfile.TemporaryDirectory() as name:
        models = {family: save_model(family, Path(name, family)) for family in FAMILIES}
        for model in models.values():
            read_again(model, Path(name, "first"), "abcd", args.characters)
        for number, (change, letters) in enumerate(CHANGES.items()):
            store = shutil.copytree(Path(name, "first"), Path(name, f"store{number}"))
            counts = (
                read_again(x, store, letters, args.characters, **options) for x in models.values()
            )
            print(f"| {change} |", " | ".join(counts), "|")


if __name__ == "__main__":
    main()
