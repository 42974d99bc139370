import pytest

from foveal.documents.sources import read_documents
from foveal.errors import FovealError

from helpers.files import make

FILES = ["#a", "a.log", "b.md", "old/b.md", "sub/keep.log", "sub/old/c.md"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    make(tmp_path / "docs", dict.fromkeys(FILES, "text"))
    monkeypatch.chdir(tmp_path)


def names(sources, exclude):
    return [x.name.removeprefix("docs/") for x in read_documents(sources, exclude=exclude)]


@pytest.mark.parametrize(
    ("exclude", "gone"),
    [
        ("*.log", ["a.log", "sub/keep.log"]),
        (["*.log", "!keep.*"], ["a.log"]),
        ("old/", ["old/b.md", "sub/old/c.md"]),
        (["/old", "#a"], ["old/b.md", "#a"]),
        ("sub/**/*.md", ["sub/old/c.md"]),
        ("docs/old/", ["old/b.md"]),
        ("./docs/b.md", ["b.md"]),
    ],
)
def test_patterns_are_those_of_gitignore_or_paths_as_typed(exclude, gone):
    assert names(["docs"], exclude) == [name for name in FILES if name not in gone]


def test_named_files_are_excluded_too():
    assert names(["docs/a.log", "docs/b.md", "docs/sub/old/c.md"], ["*.log", "old/"]) == ["b.md"]
    with pytest.raises(FovealError, match="every file is excluded"):
        names(["docs/a.log"], "*.log")
    with pytest.raises(FovealError, match="excluded or secret"):
        names(["docs"], "*")


def test_a_link_does_not_bring_an_excluded_file_back(tmp_path):
    (tmp_path / "docs/link").symlink_to("a.log")
    with pytest.warns(UserWarning, match="links"):
        assert "link" not in names(["docs"], "a.log")


def test_a_mistaken_pattern_is_named():
    with pytest.warns(UserWarning, match="no file matches the excluded pattern 'olde/'"):
        assert names(["docs"], "olde/") == FILES
    for pattern in ("", "!", "a\\"):
        with pytest.raises(FovealError, match="exclude takes patterns"):
            names(["docs"], pattern)
