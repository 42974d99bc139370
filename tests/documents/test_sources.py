import io
import os
import socket
import subprocess
import sys
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from foveal.documents import isolation
from foveal.documents.document import Document, paged
from foveal.documents.sources import read_documents
from foveal.errors import FovealError

from helpers.documents import archive, docx, draw, epub, paragraph, pdf
from helpers.files import make


def test_files_of_one_name_are_told_apart(tmp_path, monkeypatch):
    make(tmp_path, dict.fromkeys(["2023/a.txt", "2024/a.txt", "x/q/b", "y/q/b", "y/c"], "text"))
    monkeypatch.chdir(tmp_path / "2023")
    sources = ["a.txt", "../2024/a.txt", "./a.txt", "../x/q", "../y/q", "../y/c"]
    names = ["2023/a.txt", "2024/a.txt", "2023/a.txt", "x/q/b", "y/q/b", "c"]
    assert [document.name for document in read_documents(sources)] == names


def test_a_given_document_keeps_its_pages():
    document = paged("a", ["One", "", "Three"])
    assert read_documents([document])[0].pages == document.pages != ()


def test_a_huge_file_is_refused_unread(tmp_path):
    path = tmp_path / "huge.txt"
    path.write_text("text " * 20000)
    os.truncate(path, 50 * 10**9)
    tracemalloc.start()
    with pytest.raises(FovealError, match="over the limit of 32 MB"):
        read_documents([path])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    with pytest.raises(FovealError, match="the input is over the limit"):
        read_documents([Document("a", "a" * 10**6)] * 33)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_small_file_cannot_take_much_memory(open_isolated):
    line = f"({'word ' * 16}) ' "
    with pytest.raises(FovealError, match="too large to read in 300 MB"):
        open_isolated(pdf(f"BT /F 1 Tf 1 TL 10 780 Td {line * 100_000} ET"))


def test_a_reader_is_given_only_so_long(open_isolated, monkeypatch):
    monkeypatch.setattr(isolation, "MAX_SECONDS", 0.001)
    with pytest.raises(FovealError, match="seconds to read"):
        open_isolated(pdf(draw("Text.")))


def test_threads_read_at_once(tmp_path):
    make(tmp_path, {f"{i}.pdf": pdf(draw(f"Text {i}.")) for i in range(4)})
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda path: read_documents([path])[0].text, sorted(tmp_path.iterdir()))
    assert list(found) == [f"Text {i}." for i in range(4)]


def test_warnings_and_refusals_leave_the_readers_process(open_isolated):
    with pytest.warns(UserWarning, match=r"a\.html as cp1252"):
        assert open_isolated("<p>“Fine”…".encode("cp1252"), "a.html").text == "“Fine”…"
    with pytest.raises(FovealError, match=r"a\.pdf is a damaged PDF"):
        open_isolated(b"%PDF-1.7", "a.pdf")


def test_a_missing_extra_is_named(read, monkeypatch):
    monkeypatch.delitem(sys.modules, "foveal.documents.readers.html", raising=False)
    monkeypatch.setitem(sys.modules, "selectolax.lexbor", None)
    with pytest.raises(FovealError, match=r"pip install 'foveal\[documents\]'"):
        read(b"<p>Text.", "a.html")


def test_a_pipe_is_read_without_torch_or_modules_from_the_working_folder(tmp_path):
    (tmp_path / "anydoc.py").write_text("raise SystemExit(9)")
    code = (
        "import sys; from foveal.documents.sources import STDIN, read_documents;"
        "print(read_documents([STDIN])[0].text, {'torch', 'transformers'} & set(sys.modules))"
    )
    file = docx(paragraph("Piped."))
    result = subprocess.run(
        [sys.executable, "-c", code], input=file, cwd=tmp_path, capture_output=True
    )
    assert result.stdout == b"Piped. set()\n"


def test_no_reader_opens_a_socket_or_another_file(open_isolated, tmp_path):
    (tmp_path / "private").write_text("p {display: none} private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for address in (
            f"http://127.0.0.1:{server.getsockname()[1]}/",
            f"file://{tmp_path}/private",
        ):
            links = f'<link rel="stylesheet" href="{address}"/><img src="{address}"/>'
            page = f'{links}<iframe src="{address}"></iframe><p>Text.</p>'
            assert open_isolated(page, "a.html").text == open_isolated(epub(page)).text == "Text."
            entity = f'<!DOCTYPE d SYSTEM "{address}" [<!ENTITY e SYSTEM "{address}">]>'
            with zipfile.ZipFile(io.BytesIO(docx(paragraph("Text.&e;")))) as file:
                parts = {name: file.read(name) for name in file.namelist()}
            parts["word/document.xml"] = entity.encode() + parts["word/document.xml"]
            assert "private" not in open_isolated(archive(parts)).text
        with pytest.raises(BlockingIOError):
            server.accept()
