"""The main paths as Windows and macOS take them, each beside the answer that this system gives.

By default Linux pretends to be those. `make systems` names a real Python in FOVEAL_TEST_PYTHON.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from foveal import Session, system

from helpers.documents import draw, pdf

REAL = shlex.split(os.environ.get("FOVEAL_TEST_PYTHON", ""))
MAIN = "import sys, foveal.cli; sys.exit(foveal.cli.main())"
# Preparing a model imports transformers, which takes minutes under Wine.
KEEP = """
import pathlib, sys
from foveal.loading.prepared import files, folder, manifest
(path,) = pathlib.Path("linux").glob("models-*/*")
theirs, _ = manifest.read_manifest(path)
model = files.read_model(path, theirs)
kept = folder.PreparedFolder().keep(model, manifest.Origin.of(sys.argv[1], theirs.weights))
assert kept is not model
"""
NAME, QUESTION = "zażółć [1].pdf", "What do ~, *.pdf and %PATH% hold?"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can pretend")


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """The working folder, whose prepared model and PDF the tests share."""
    path = tmp_path_factory.mktemp("systems") / "wörk"
    path.mkdir()
    lines = [draw(f"Shelf {n} holds {n * n} jars.", y=780 - 14 * n) for n in range(50)]
    (path / NAME).write_bytes(pdf("".join(lines)))
    return path


@pytest.fixture(scope="module")
def expected(place, small_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOVEAL_CACHE_DIR", str(place / "linux"))
        session = Session(small_folder, [place / NAME], cache=False)
        return session.ask(QUESTION, max_new_tokens=8, temperature=0).text


@pytest.fixture(scope="module")
def start(place, expected, small_folder):
    def start(*arguments, code=MAIN, platform="win32"):
        own = {"FOVEAL_CACHE_DIR": "cache", "FOVEAL_DATA_DIR": "data", "FOVEAL_EMBEDDER": "none"}
        if not REAL:
            own |= {"PRETEND_PLATFORM": platform, "PYTHONPATH": f"{Path(__file__).parent}/pretend"}
        command = [*(REAL or [sys.executable]), "-c", code, *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, cwd=place, env=os.environ | own, encoding="utf-8", **pipes)

    keeping = start(small_folder, code=KEEP)
    assert keeping.communicate() == ("", "")
    return start


@pytest.fixture
def run(start):
    def run(*arguments, typed="", **options):
        process = start(*arguments, **options)
        out, err = process.communicate(typed)
        assert process.returncode == 0, err
        assert not re.search("(?i)warning(?!: the first that was cut)", err), err
        return out

    return run


@pytest.fixture
def model(small_folder):
    return "--model", small_folder, "--max-new-tokens", 8, "--temperature", 0


def test_ask_reads_a_pdf_and_then_its_stored_rows_in_place(run, model, expected):
    first = json.loads(run("ask", "*[1].pdf", "-q", QUESTION, "--json", *model))
    again = json.loads(run("ask", NAME, "-q", QUESTION, "--json", "--memory", "8MB", *model))
    assert first["answer"] == again["answer"] == expected
    assert again["cached_tokens"] > 500


@pytest.mark.skipif(bool(REAL), reason="there is no macOS to run")
def test_ask_on_macos(run, model, expected):
    out = run("ask", NAME, "-q", QUESTION, "--json", "--memory", "8MB", *model, platform="darwin")
    assert json.loads(out)["answer"] == expected


def test_chat_writes_utf8_to_a_pipe(run, model, expected):
    with pytest.raises(UnicodeEncodeError):
        expected.encode("cp1252")
    assert expected.strip() in run("chat", NAME, *model, typed=f"{QUESTION}\n")


def test_batch_replaces_its_results(run, model, place, expected):
    (place / "jobs.jsonl").write_text(json.dumps({"document": NAME, "question": QUESTION}))
    (place / "out.jsonl").write_text('{"job": "cut short')
    run("batch", "jobs.jsonl", "-o", "out.jsonl", *model)
    assert json.loads((place / "out.jsonl").read_bytes())["answer"] == expected


def test_serve_answers_and_logs(start, small_folder):
    body = json.dumps({"model": str(small_folder), "prompt": "Shelf", "max_tokens": 3}).encode()
    with start("serve", "--model", small_folder, "--port", 0) as server:
        try:
            url = next(filter(None, (re.search(r"http://\S+", x) for x in server.stderr)))[0]
            request = Request(f"{url}/completions", body, {"Content-Type": "application/json"})
            with build_opener(ProxyHandler({})).open(request) as reply:
                assert json.load(reply)["usage"]["completion_tokens"] == 3
            assert "/v1/completions 200" in server.stderr.readline()
        finally:
            server.kill()


def test_files_that_are_in_use(run):
    code = Path(__file__).with_name("files_in_use.py").read_text()
    assert run(code=code) == "done\n"


def test_a_reader_that_outgrows_its_memory_is_ended(start):
    code = """
import time
from foveal import system
system.limit_memory(100_000_000)
time.sleep(0.2)
print("within", flush=True)
held = b"x" * 100_000_000
time.sleep(20)
"""
    process = start(code=code)
    assert process.communicate()[0] == "within\n"
    assert system.crashed(process.returncode)
