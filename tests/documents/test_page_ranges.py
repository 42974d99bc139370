import pytest

from foveal.documents.document import Document, paged
from foveal.documents.sources import read_documents
from foveal.errors import FovealError

DOCUMENTS = [
    paged("x/long.pdf", [f"L{number}" for number in range(1, 10)]),
    Document("notes.txt", "Notes"),
    paged("x/a:b.pdf", ["S1", "", "S3"]),
]


@pytest.mark.parametrize(
    ("pages", "kept"),
    [
        ("3-4, 9,1", "L1 L3 L4 L9 Notes S1 S3"),
        ("8-", "L8 L9 Notes"),
        (["2", "2-3"], "L2 L3 Notes S3"),
        ("long.pdf:9-99", "L9 Notes S1 S3"),
        (["1", "../x/a:b.pdf:3"], "L1 Notes S3"),
    ],
)
def test_only_the_pages_asked_for_are_kept_under_their_own_numbers(pages, kept):
    documents = read_documents(DOCUMENTS, pages=pages)
    assert " ".join(word for x in documents for word in x.text.split()) == kept
    for document in documents:
        for page in document.pages:
            assert document.text[page.start + 1 : page.stop] == str(page.number)


@pytest.mark.parametrize("pages", ["", "0", "7-3", "3,", "-3", "1-2-3", "three", "long.pdf:"])
def test_a_faulty_range_is_refused_before_any_file_is_read(pages):
    with pytest.raises(FovealError, match="pages takes numbers from 1"):
        read_documents(["missing.pdf"], pages=pages)


@pytest.mark.parametrize(
    ("documents", "pages", "error"),
    [
        (DOCUMENTS, "10", "no text of x/long.pdf, whose last page with text is 9"),
        (DOCUMENTS, "a:b.pdf:2", "no text of x/a:b.pdf"),
        (DOCUMENTS, "y/long.pdf:2", "not among the documents"),
        (DOCUMENTS, "notes.txt:2", "notes.txt has no pages"),
        (DOCUMENTS[1:2], "2", "needs a file with pages"),
        ([*DOCUMENTS, paged("y/long.pdf", ["A"])], "long.pdf:1", "both x/long.pdf and y/long.pdf"),
    ],
)
def test_a_range_that_selects_nothing_is_refused(documents, pages, error):
    with pytest.raises(FovealError, match=error):
        read_documents(documents, pages=pages)
