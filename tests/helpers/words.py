"""A tokenizer for the tiny models."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from helpers.models import VOCAB

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def numbers():
    """Each token is its own id in decimal, except 0, which pads, and 1, which ends."""
    words = ["<pad>", "<end>", *map(str, range(2, VOCAB))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "2"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
