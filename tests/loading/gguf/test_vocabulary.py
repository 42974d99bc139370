"""A GGUF's tokenizer gives the ids of the original."""

import io
import json

import numpy as np
import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, GemmaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

import foveal
from foveal.engine.sampling import Sampler
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.opened import open_model
from foveal.text.chat import encode_chat

from helpers.gguf_files import GgufFile, tokenizer_keys, varied
from helpers.models import SMOL
from helpers.text import prose

NO_TABLE = {"gemma4_text": {"hidden_size_per_layer_input": 0}}
TEXTS = [
    "",
    " ",
    "  Two spaces,\tthen\r\n\r\n  lines \n",
    "I'VE said he's 4 ½, in   1234567 or\n\n3.14/x!!\n/",
    "cafe\u0301 café camelCase HTTPServer 天气 нещо हिन्दी 🦙",
    prose(2000),
]


def test_the_tokenizer_and_template_are_the_originals(file, path, words):
    ours = foveal.load_tokenizer(file.write(path))
    for text in [*TEXTS, "a<end> b"]:
        assert ours.encode(text) == words.encode(text)
        assert ours.decode(ours.encode(text)) == text
    assert (ours.eos_token, ours.pad_token, ours.bos_token) == ("<end>", "<pad>", None)
    chat = [{"role": "user", "content": "Why?"}]
    assert ours.apply_chat_template(chat) == words.apply_chat_template(chat)
    ids = encode_chat(open_model(str(path), "rot8").tokenizer, [("user", "a<end>b")])
    assert ids.count(words.eos_token_id) == 1  # The template's, and not the message's.


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<pad>"])
@pytest.mark.parametrize("add_bos", [True, False])
def test_a_chat_has_one_start_token_if_the_file_asks(start, add_bos, file, path, words):
    file.keys["tokenizer.chat_template"] = start + "{{ messages[0].content }}"
    file.keys["tokenizer.ggml.bos_token_id"] = words.pad_token_id
    file.keys["tokenizer.ggml.add_bos_token"] = add_bos
    ids = encode_chat(open_model(str(file.write(path)), "rot8").tokenizer, [("user", "Why?")])
    assert ids == [words.pad_token_id] * bool(add_bos or start) + words.encode("Why?")


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "family", "pre"),
    [(SMOL, "llama", "smollm"), ("ibm-granite/granite-3.1-1b-a400m-instruct", "granite", "refact")],
)
def test_real_vocabularies(name, family, pre, path):
    file = GgufFile(varied(family))
    file.keys |= tokenizer_keys(AutoTokenizer.from_pretrained(name), pre)
    ours = foveal.load_tokenizer(file.write(path))
    original = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    assert [ours.encode(text) for text in TEXTS] == [original.encode(text).ids for text in TEXTS]


def words_of(backend, text):
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize("pre", ["qwen2", "qwen35", "llama-bpe"])
def test_rules_cut_as_those_of_transformers(pre, file, path):
    original = (Qwen3_5Tokenizer if pre == "qwen35" else Qwen2Tokenizer)().backend_tokenizer
    if pre == "llama-bpe":
        pattern = tokenizers.Regex(TikTokenConverter().pattern)
        original.normalizer = None
        original.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    file.keys |= {"tokenizer.ggml.pre": pre, "tokenizer.ggml.bos_token_id": 1}
    ours = foveal.load_tokenizer(file.write(path))
    for text in TEXTS:
        assert words_of(ours.backend_tokenizer, text) == words_of(original, text)
    is_llama = pre == "llama-bpe"
    assert ours.encode("") == [1] * is_llama
    assert json.loads(ours.backend_tokenizer.to_str())["model"]["ignore_merges"] == is_llama


@pytest.mark.parametrize("add_space", [True, False])
def test_sentencepiece(add_space, path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(20_000).split(".")),
        model_writer=trained,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        add_dummy_prefix=add_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    file = GgufFile(varied())
    file.keys |= {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.tokens": original.id_to_piece(list(range(700))),
        "tokenizer.ggml.scores": original.get_score(list(range(700))),
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 441,
        "tokenizer.ggml.add_space_prefix": add_space,
    }
    ours = foveal.load_tokenizer(file.write(path))
    for text in TEXTS:
        assert ours.encode(text) == [1, *original.encode(text)]
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    if add_space:  # One space follows a control token, whether or not the template writes it.
        expected = [1, *original.encode("a"), 2, *original.encode("the")]
        assert ours.encode("a</s>the") == ours.encode("a</s> the") == expected


def test_sentencepiece_whose_scores_were_lost(path):
    pieces = ["<unk>", "<s>", "</s>", "▁▁", "bc", "ab", "▁a", "▁", "a", "b", "c"]
    file = GgufFile(varied())
    file.keys |= {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.scores": [-1000.0] * len(pieces),
        "tokenizer.ggml.token_type": [2, 3, 3] + [1] * 8,
    }
    assert foveal.load_tokenizer(file.write(path)).tokenize(" abc") == ["▁", "▁a", "bc"]


def test_kinds_of_tokens_and_where_an_answer_ends(words, path):
    file = GgufFile(varied(vocab_size=1030), words)
    extra = {"<think>": 4, "<|eom_id|>": 3, "<turn>": 3, "<other>": 3, "[PAD1]": 5, "[PAD2]": 5}
    file.keys["tokenizer.ggml.tokens"] += list(extra)
    file.keys["tokenizer.ggml.token_type"] += list(extra.values())
    file.keys["tokenizer.ggml.eot_token_id"] = 1026
    file.keys["tokenizer.ggml.eos_token_id"] = 0  # The template ends a turn with another token.
    file.keys |= {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_templates": ["a"]}
    opened = open_model(str(file.write(path)), "rot8")
    ids = opened.tokenizer.encode("<think><other>")
    assert ids == [1024, 1027]
    assert opened.tokenizer.decode(ids, skip_special=True) == "<think>"
    assert opened.tokenizer.piece(1028) is None
    assert sorted(opened.load(0)[1].stop_tokens) == [0, words.eos_token_id, 1025, 1026]
    assert foveal.load_tokenizer(path).chat_template["tool_use"] == "tools"


def with_tokens(family, words, extra):
    """A file of that family, with further tokens of the given types from id 1024 on."""
    file = GgufFile(varied(family, vocab_size=1040, **NO_TABLE.get(family, {})), words)
    file.keys["tokenizer.ggml.tokens"] += list(extra)
    file.keys["tokenizer.ggml.token_type"] += list(extra.values())
    return file


@pytest.mark.parametrize(
    ("family", "stops"),
    [
        ("llama", []),
        ("phi3", ["<|end|>"]),
        ("gpt_oss", ["<|return|>", "<|call|>"]),  # <|end|> closes its reasoning.
        ("gemma2", ["<end_of_turn>"]),
        ("gemma4_text", ["<turn|>", "<|tool_response>"]),
    ],
)
def test_end_tokens_of_a_family(family, stops, words, path):
    texts = ["<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>"]
    with_tokens(family, words, dict.fromkeys(texts, 3)).write(path)
    expected = [words.eos_token_id, *(1024 + texts.index(x) for x in stops)]
    assert Checkpoint(str(path)).config.eos_token_id == expected


def test_suppressed_tokens_are_never_chosen(file, path):
    file.keys["tokenizer.ggml.suppress_tokens"] = [5, 9, 4000]
    file.write(path)
    logits = np.zeros(1024, np.float32)
    logits[[5, 9, 7]] = 3, 2, 1
    for _ in ("cold", "warm"):
        _, settings = open_model(str(path), "rot8").load(0)
        assert settings.processors is None  # With any, the model would not be prepared.
        assert Sampler(settings.sampling([1], 1, 0, None), [1]).choose(logits) == 7


def test_smollm3_takes_whole_words_as_llama3_does(words, path):
    file = with_tokens("smollm3", words, {"zqzq": 1})
    file.keys["tokenizer.ggml.pre"] = "smaug-bpe"
    assert foveal.load_tokenizer(file.write(path)).encode("zqzq") == [1024]


def test_gpt_4o_cuts_by_case(file, path):
    file.keys["tokenizer.ggml.pre"] = "gpt-4o"
    backend = foveal.load_tokenizer(file.write(path)).backend_tokenizer
    expected = ["I'VE", "Ġcamel", "Case's", "Ġ", "123", "4", "!Ċ/", "x"]
    assert words_of(backend, "I'VE camelCase's 1234!\n/x") == expected


def test_gemma4s_tokenizer(path):
    controls = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|channel>"]
    pieces = [*controls, *(f"<0x{x:02X}>" for x in range(256)), *"▁\nthea"]
    merges = [("\n", "\n"), ("h", "e"), ("t", "h"), ("▁", "t"), ("▁t", "he"), ("▁", "▁")]
    pieces += sorted(map("".join, merges))  # So ids say nothing of the merges' order.
    original = GemmaTokenizer({x: n for n, x in enumerate(pieces)}, merges)
    file = GgufFile(varied("gemma4_text", **NO_TABLE["gemma4_text"]))
    file.keys |= {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.token_type": [3] * 5 + [4] + [6] * 256 + [1] * 12,
        "tokenizer.ggml.bos_token_id": 2,
    }
    ours = foveal.load_tokenizer(file.write(path))
    for text in TEXTS:
        assert ours.encode(text) == [2, *original.encode(text, add_special_tokens=False)]
        assert ours.decode(ours.encode(f"<|channel>{text}"), skip_special_tokens=True) == text


def test_phi3s_markers_swallow_white_space(path):
    pieces = ["<unk>", "<s>", "</s>", "<|user|>", "▁a", "▁", "a", "\n"]
    found = []
    for family in ("phi3", "llama"):
        file = GgufFile(varied(family))
        file.keys |= {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": pieces,
            "tokenizer.ggml.scores": [0.0] * len(pieces),
            "tokenizer.ggml.token_type": [2, 3, 3, 3] + [1] * 4,
        }
        found.append(foveal.load_tokenizer(file.write(path)).encode("<|user|>\na"))
    assert found == [[1, 3, 4], [1, 3, 5, 7, 6]]
