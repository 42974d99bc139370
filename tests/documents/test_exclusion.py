import warnings
from pathlib import Path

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
    with pytest.raises(FovealError, match="every file is excluded"), pytest.warns(match="docs"):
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


@pytest.mark.parametrize("start", ["docs", "../docs", "absolute"])
def test_a_wildcard_loses_what_its_folder_would(tmp_path, monkeypatch, start):
    if start != "docs":
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir(tmp_path / "elsewhere")
    folder = tmp_path / "docs" if start == "absolute" else Path(start)
    files = [folder / name for name in FILES]
    for exclude in ("old/", "/old/b.md", f"{folder}/old/", ["old/", "!b.md"], "sub/*/c.md"):
        expected = len(names([folder], exclude))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert len(names(sorted(folder.iterdir()), exclude)) == expected
        assert all("old, whose text is all excluded" in str(x.message) for x in caught)
        assert len(names(files, exclude)) == expected


def test_a_folder_that_is_given_alone_is_not_excluded_by_its_own_name():
    with pytest.warns(UserWarning, match="no file matches"):
        assert names(["docs/old"], "old/") == ["old/b.md"]
