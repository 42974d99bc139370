import pytest

from foveal.documents.document import Document, paged
from foveal.documents.excerpt import Excerpt, section
from foveal.documents.sources import read_documents


def excerpt_of(document, words):
    start = document.text.index(words)
    return Excerpt(document, start, start + len(words))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_those_of_an_editor(open_isolated, encoding, end):
    lines = ["", "", "one\fstill\u2028one", "\f", "two", "three", ""]
    document = open_isolated(end.join(lines).encode(encoding), "a.txt")
    assert excerpt_of(document, "still").place == "a.txt, line 3"
    assert excerpt_of(document, "\ntwo\nthree\n").lines == (5, 6)
    assert section(excerpt_of(document, "two\nth")) == "Document: a.txt, lines 5-6\n\ntwo\nth"


def test_pages_keep_their_numbers_past_empty_ones():
    document = paged("a.pdf", ["One", "", "Three\nlines", "Four"])
    assert excerpt_of(document, "\n\nThree").place == "a.pdf, page 3"
    assert excerpt_of(document, "One\n\n").place == "a.pdf, page 1"
    both = excerpt_of(document, "lines\n\nF")
    assert (both.place, both.page, both.lines) == ("a.pdf, pages 3-4", 3, None)


def test_converted_text_has_no_lines(read, open_isolated):
    document = open_isolated("<html><p>One</p><p>Two</p>", "a.html")
    assert excerpt_of(document, "Two").place == "a.html"
    assert excerpt_of(Document("given", "One\nTwo"), "Two").lines == (2, 2)


def test_a_document_keeps_its_pages_when_its_line_ends_change():
    given = paged("a.pdf", ["one\r\ntwo\r\n", "", "three\rfour\r\nfive", "six"])
    [document] = read_documents([given])
    pages = {x.number: document.text[x.start : x.stop] for x in document.pages}
    assert pages == {1: "one\ntwo\n", 3: "three\nfour\nfive", 4: "six"}
    [converted] = read_documents([Document("a.docx", "one\r\ntwo", has_lines=False)])
    assert excerpt_of(converted, "two").place == "a.docx"
