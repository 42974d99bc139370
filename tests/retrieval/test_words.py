import math
import random

import pytest

from foveal.retrieval.words import WordIndex, postings, terms


def scores(question, *documents):
    return WordIndex([postings(x) for x in documents], list(map(len, documents))).scores(question)


def test_scores_follow_the_formula_of_bm25():
    chance = random.Random(0)
    texts = [chance.choices("bcdfghjk", range(1, 9), k=chance.randrange(12)) for _ in range(30)]
    mean = sum(map(len, texts)) / 30

    def gain(word, text):
        holders, count = sum(word in other for other in texts), text.count(word)
        rarity = math.log(1 + (30 - holders + 0.5) / (holders + 0.5))
        return rarity * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(text) / mean))

    joined = [" ".join(text) for text in texts]
    expected = [gain("b", text) + gain("j", text) for text in texts]
    assert scores("b j z", joined[:7], [], joined[7:]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("question", "best", "worse"),
    [
        ("parseHeader", "def parse_header(x)", "parse a long header"),
        ("http server", "class HTTPServer", "class Observer"),
        ("Who connects?", "the connection", "the cone"),
        ("CAFE", "un café", "un cafard"),
        ("東京の人口は", "東京都の人口が増えた", "京都の入口と東の人"),
        ("किताब", "यह किताब है", "यह कातिब है"),
        ('"lock" NOT (door* OR', "lock the door", "lock the gate"),
    ],
)
def test_other_forms_of_a_word_are_found(question, best, worse):
    first, second = scores(question, [best, worse])
    assert first > second


def test_text_without_words_scores_nothing():
    assert terms("?! _ 😀") == []
    assert list(scores("?", ["!", "..."])) == [0, 0]
