"""Files that requests carry."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from foveal.documents.sources import read_documents
from foveal.server import files

CHAT = "/v1/chat/completions"


def encoded(data):
    return base64.b64encode(data).decode()


def chat(*parts, **fields):
    content = [{"type": "file", "file": part} for part in parts]
    return {"messages": [{"role": "user", "content": content}], **fields}


def refusal(shared, body, path=CHAT):
    status, raw = shared.fetch(path, body)
    return status, json.loads(raw)["error"]["message"]


def test_each_protocol_reads_a_file_as_the_commands_do(shared, puppet, tmp_path):
    from fpdf import FPDF

    pdf = FPDF()
    pdf.add_page()
    pdf.set_font("helvetica")
    pdf.cell(text="The door code is 4471.")
    pdf.output(str(tmp_path / "door.pdf"))
    (document,) = read_documents([tmp_path / "door.pdf"])
    data, question = encoded(bytes(pdf.output())), {"type": "text", "text": "Which code?"}
    file = {"filename": "door.pdf", "file_data": f"data:application/pdf;base64,{data}"}
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    text = {"type": "text", "media_type": "text/plain", "data": document.text}
    parts = [
        (CHAT, "messages", {"type": "file", "file": file}),
        ("/v1/responses", "input", {"type": "input_file", **file, "file_data": data}),
        ("/v1/messages", "messages", {"type": "document", "title": "door.pdf", "source": source}),
        ("/v1/messages", "messages", {"type": "document", "title": "door.pdf", "source": text}),
    ]
    for path, field, part in parts:
        assert (
            shared.fetch(path, {field: [{"role": "user", "content": [part, question]}]})[0] == 200
        )
        assert (
            puppet.messages[0].text == "Document: door.pdf\n\nThe door code is 4471.\n\nWhich code?"
        )


def test_a_media_type_tells_the_format_of_a_file_with_no_suffix(shared, puppet):
    shared.fetch(CHAT, chat({"file_data": f"data:text/html;base64,{encoded(b'<p>A &amp; B')}"}))
    assert puppet.messages[0].text == "Document: file\n\nA & B\n"


def test_a_long_text_is_decoded_outside_the_server(shared, monkeypatch):
    monkeypatch.setattr("foveal.documents.files.decode", pytest.fail)
    picture = f"![](data:image/png;base64,{'A' * 70_000})"
    body = chat({"filename": "a.md", "file_data": encoded(f"Café {picture}".encode())})
    assert (
        json.loads(shared.fetch(CHAT, body | {"max_tokens": 1})[1])["usage"]["prompt_tokens"] < 99
    )


def test_no_address_is_fetched_and_no_path_is_opened(shared, puppet, tmp_path):
    (path := tmp_path / "secret.txt").write_text("The door code is 4471.")
    before = shared.metrics().get("foveal_requests_total /api/version 200")
    for place in (f"{shared.url}/api/version", path.as_uri(), str(path)):
        assert refusal(shared, chat({"file_data": place})) == (
            400,
            "the data of file is not base64",
        )
        parts = [
            (CHAT, "messages", {"type": "file", "file": {"file_id": place}}),
            ("/v1/responses", "input", {"type": "input_file", "file_url": place}),
            (
                "/v1/messages",
                "messages",
                {"type": "document", "source": {"type": "url", "url": place}},
            ),
        ]
        for route, field, part in parts:
            status, message = refusal(shared, {field: [{"role": "user", "content": [part]}]}, route)
            assert (status, "fetches no address" in message) == (400, True)
    shared.fetch(CHAT, chat({"filename": str(path), "file_data": encoded(b"Only this.")}))
    assert puppet.messages[0].text == f"Document: {path}\n\nOnly this.\n"
    assert shared.metrics().get("foveal_requests_total /api/version 200") == before


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "a.bin is empty"), (b"\x89PNG\r\n\x1a\n\0\0", "a.bin is a binary file")],
)
def test_a_file_without_text_is_refused_by_name(shared, data, cause):
    status, message = refusal(shared, chat({"filename": "a.bin", "file_data": encoded(data)}))
    assert (status, cause in message) == (400, True)


def test_files_have_limits(shared, monkeypatch):
    many = chat(*[{"file_data": encoded(b"a")}] * (files.MAX_FILES + 1))
    assert refusal(shared, many) == (400, "a request may hold at most 100 files")
    monkeypatch.setattr(files, "MAX_SECONDS", 0)
    status, message = refusal(shared, chat({"file_data": encoded(b"{\\rtf1 Late}")}))
    assert (status, "takes over 0 seconds" in message) == (400, True)
    monkeypatch.setattr(files, "read_bytes", lambda *_: files.Document("a", "a" * 5 * 10**6))
    assert refusal(shared, chat(*({"file_data": encoded(x)} for x in (b"b", b"c"))))[0] == 413


def test_a_file_is_read_once_for_each_client_and_holds_up_no_other_request(
    shared, puppet, monkeypatch
):
    begun, go_on, reads = threading.Event(), threading.Event(), []

    def read_slowly(name, data, seconds):
        reads.append(data)
        begun.set()
        assert go_on.wait(30)
        return files.Document(name, data.decode())

    monkeypatch.setattr(files, "read_bytes", read_slowly)
    slow, other = ({"file_data": encoded(data)} for data in (b"Slow", b"Other"))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(shared.fetch, CHAT, chat(slow))
        assert begun.wait(30)
        assert (shared.chat().choices[0].message.content, first.done()) == ("Yes.", False)
        go_on.set()
    for body in (chat(slow), chat(slow, user="Bob")):
        shared.fetch(CHAT, body)
    assert reads == [b"Slow"] * 2
    monkeypatch.setattr(files, "_KEPT_FILES", 1)
    shared.fetch(CHAT, chat(other, slow))
    assert reads[2:] == [b"Other", b"Slow"]
