import pytest

from foveal.tools.convert.comparison import Comparison, Figures


@pytest.mark.parametrize(
    ("perplexity", "found", "reach", "expected"),
    [
        (15, (10, 9), 64, ["1.50 times the original's, and beats", "9 of the 10 facts"]),
        (30, (10, 8), 64, ["loses to", "lost recall"]),
        (19.99, (0, 0), 600, ["ties with", "says little", "Recall was not tested"]),
    ],
)
def test_verdicts_say_what_was_lost_and_what_went_untested(perplexity, found, reach, expected):
    pairs = zip((10, perplexity, 20), (*found, 0), strict=True)
    figures = (Figures(score, count, count, 1, 1, 1) for score, count in pairs)
    report = Comparison(1, 1000, 1100, 16, reach, 99, *figures)
    assert ("lost recall" in report.verdicts[-1]) == ("lost recall" in expected)
    for line, words in zip(report.verdicts, expected, strict=True):
        assert words in line
