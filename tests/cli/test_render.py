"""What a terminal shows of streamed Markdown."""

import random
import re
import sys
import textwrap

import pytest

from foveal.cli.render import code, markdown, table
from foveal.cli.render.screen import Screen
from foveal.cli.streaming import AnswerStream

from helpers.scripted import scripted
from helpers.terminal import Terminal

ANSWER = '''\
## Steps

1. Open **the `main` valve**, *slowly*, and wait for the gauge.
   * Nested
- Last

> Quoted
---
| Part | Count |
|---|--:|
| `a|b` | 1 |
| Long name | 20 | surplus |

```python
def f(x):  # *not* emphasis
    """Return
    if so."""
```
Done.'''
SHOWN = '''\
Steps

1. Open the main valve, slowly, and
   wait for the gauge.
   • Nested
• Last

│ Quoted
───────────────────────────────────────
Part              Count
─────────  ────────────
a|b                   1
Long name  20 | surplus

── python ─────────────────────────────
def f(x):  # *not* emphasis
    """Return
    if so."""
───────────────────────────────────────
Done.
'''


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")

    def terminal(columns=40, lines=12):
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("LINES", str(lines))
        return Terminal(columns, lines)

    return terminal


def draw(text, terminal, piece=3):
    screen = Screen(terminal)
    for start in range(0, len(text), piece):
        screen.feed(text[start : start + piece])
    screen.close()
    return terminal


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_each_kind_of_block(terminal, piece):
    shown = draw(ANSWER, terminal(), piece)
    assert shown.rows() == SHOWN.split("\n")
    assert shown.text_with(bold=True) == "Steps" + "the main valve" + "Part" + "Count"
    assert shown.text_with(italics=True) == "slowly"
    assert shown.text_with(fg="cyan") == "main" + "a|b"
    assert shown.text_with(fg="magenta") == "def"  # The string's "if" is no keyword.


def test_no_color(terminal, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    shown = draw(ANSWER, terminal())
    assert {cell.fg for row in shown.cells() for cell in row} == {"default"}
    assert shown.rows()[2].startswith("1. Open the `main` valve")


@pytest.mark.parametrize(
    "text",
    [
        "Use <tag> or List<T> &amp; </tag>",
        "<!-- a comment -->",
        "a_b_c, __init__ and _x_",
        "2*3*4 = 2**3**1 * (a)*b*(c)",
        "f(*args, **kwargs) on *.py, src/*/x/*",
        r"\(x\) \[y\] C:\_dir\*",
        "[bold red]not rich[/] :smile:",
        "t[i](x) ![alt](a.png) [1]: note",
        "#include ~~gone~~ `open",
        "| no table |",
        "|\n|",
        "+ added",
    ],
)
def test_text_that_looks_like_markup_stays(terminal, text):
    assert draw(text, terminal()).rows() == [*text.split("\n"), ""]


def test_control_codes_are_not_obeyed(terminal):
    shown = draw("one\n\x1b[2J\x1b[31m\x9b1A\rtwo\x07", terminal())
    assert shown.rows() == ["one", "�[2J�[31m�1A�two�", ""]


def test_a_piece_shows_at_once(terminal):
    shown = terminal()
    screen = Screen(shown)
    for piece, row in [("So **bo", "So **bo"), ("ld** and", "So bold and")]:
        screen.feed(piece)
        assert shown.rows() == [row]


@pytest.mark.parametrize("columns", [23, 40])
def test_a_paragraph_longer_than_the_screen_wraps_as_textwrap_does(terminal, columns):
    generator = random.Random(columns)
    words = ["abcdefgh"[: generator.randint(1, 8)] for _ in range(300)]
    pairs = [f"{a} {b}" for a, b in zip(words[::2], words[1::2], strict=True)]
    source = " ".join(pair if i % 3 else f"**{pair}**" for i, pair in enumerate(pairs))
    shown = draw(f"* {source}", terminal(columns, 8), piece=5)
    wanted = textwrap.wrap(
        " ".join(words), columns - 1, initial_indent="• ", subsequent_indent="  "
    )
    assert shown.rows() == [*wanted, ""]
    assert shown.text_with(bold=True).replace(" ", "") == "".join(pairs[::3]).replace(" ", "")


def test_wide_characters_take_two_columns(terminal):
    shown = draw("这是**粗体**文字" * 30, terminal(21))
    assert shown.rows() == [*textwrap.wrap("这是粗体文字" * 30, 10), ""]


def test_a_table_longer_than_the_screen(terminal):
    source = "| n | square |\n|-|-|\n" + "".join(f"| {n} | {n * n} |\n" for n in range(30))
    rows = draw(source, terminal()).rows()[2:-1]
    assert [row.split() for row in rows] == [[str(n), str(n * n)] for n in range(30)]
    assert len({row.rindex(" ") for row in rows}) == 1


def test_no_word_is_lost_however_the_text_is_cut(terminal):
    marks = ["*", "**", "`", "```", "|", "\n|-|-|\n", "\n| ", "# ", "- ", "> ", "\t", "_", "界"]
    marks += [" ", " ", "\n", "\n", " " * 30, "." * 70]
    for seed in range(12):
        generator = random.Random(seed)
        text = "".join(
            generator.choice(marks) + generator.choice(["", "x", "y"]) for _ in range(80)
        )
        whole, cut = (draw(text, terminal(30, 20), piece).rows() for piece in (10**6, 9))
        assert cut == whole
        assert sorted(re.findall("[xy]", "".join(cut))) == sorted(re.findall("[xy]", text))


@pytest.mark.parametrize(
    ("opening", "unit"),
    [
        ("", "some **bold** and *open `text "),
        ("", "x*"),
        ("|a|b|\n|-|-|\n", "| *a* | b |\n"),
        ('```python\n"""\n', "a string that never ends, " * 3 + "\n"),
    ],
)
def test_work_grows_in_step_with_the_answer(monkeypatch, opening, unit):
    work = []
    for module, name in [
        (markdown, "inline"),
        (markdown, "wrap"),
        (table, "wrap"),
        (code, "styled"),
    ]:

        def counted(text, *rest, real=getattr(module, name)):  # noqa: B008
            work[-1] += len(text)
            return real(text, *rest)

        monkeypatch.setattr(module, name, counted)
    for size in (2000, 6000):
        work.append(0)
        formatter = markdown.Markdown(30, 20, colour=True)
        for piece in [opening, *re.findall("(?s).{1,40}", unit * (size // len(unit)))]:
            formatter.feed(piece)
            formatter.live()
    assert 0 < work[1] < 4 * work[0]


def answer(monkeypatch, shown, **options):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", shown)
        patch.setattr(sys, "stderr", shown)
        stream = AnswerStream(**{"markdown": True, "thoughts": True} | options)
        stream.reasoning("Hm\x1b.")
        waiting = shown.rows()
        stream.text("**Yes**")
        stream.close(is_answered=True)
    return waiting, shown.rows()


def test_reasoning_is_dim_or_hidden(terminal, monkeypatch):
    shown = terminal()
    assert answer(monkeypatch, shown) == (["Hm�."], ["Hm�.", "", "Yes", ""])
    assert shown.written[0] == "\x1b[2mHm�.\x1b[0m"  # pyte knows no faint text.
    assert answer(monkeypatch, terminal(), thoughts=False) == (["Thinking..."], ["Yes", ""])


def test_raw_text_on_request_and_on_a_dumb_terminal(terminal, monkeypatch):
    assert answer(monkeypatch, terminal(), markdown=False)[1][2:] == ["**Yes**", ""]
    monkeypatch.setenv("TERM", "dumb")
    answer(monkeypatch, shown := terminal())
    assert "".join(shown.written) == "Hm�.\n\n**Yes**\n"


def test_ask_draws_only_on_a_terminal_and_says_what_it_read(run, terminal, monkeypatch, tmp_path):
    (tmp_path / "a.txt").write_text("It is **Yes** <b> here.")
    model = scripted(tmp_path / "m", ["**Yes**", "<b>", "<end>"])
    command = "ask", "a.txt", "-q", "Why?", "-m", model, "--passages", "--embedder", "none"
    piped = run(*command)
    assert piped.out == "**Yes** <b>\n"
    assert piped.err[0].startswith("Read only 1 passage")
    assert "--parts" in piped.err[0]
    for options, row in [([], "Yes <b>"), (["--raw"], "**Yes** <b>")]:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", shown := terminal(60))
            run(*command, *options)
        source = '1. a.txt, line 1: "It is **Yes** <b> here."'
        assert shown.rows() == [row, "", "Sources:", source, ""]
