"""What importing costs, and what a fresh process chooses."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import foveal
from foveal.host.native import lib

TOOLKIT = r"(?<!\S)(?:entmax|foveal\.(?:nn|convert|decode|memory|probe|vision))\b\S*"


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_help_does_not_import_torch():
    code = "import sys, foveal.cli; foveal.cli.main(); print('torch' in sys.modules)"
    lines = python("-c", code, "ask", "--help").stdout.splitlines()
    assert lines[0].startswith("Usage: foveal ask")
    assert lines[-1] == "False"


@pytest.mark.parametrize("name", ["", "portable"])
def test_version_names_the_kernel_without_torch(name):
    code = "import sys, foveal.cli; foveal.cli.main(); print('torch' in sys.modules)"
    result = python("-c", code, "--version", FOVEAL_KERNEL=name)
    kernel = name or lib.available_kernels()[0]
    assert result.stdout == f"foveal {foveal.__version__} ({kernel} kernel)\nFalse\n"
    assert not result.stderr


def test_version_refuses_an_unknown_kernel():
    code = "import sys, foveal.cli; sys.exit(foveal.cli.main())"
    result = python("-c", code, "--version", FOVEAL_KERNEL="sse9")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: FOVEAL_KERNEL: no kernel named 'sse9'")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kernels_use_as_many_threads_as_pytorch():
    code = """
import os, pathlib, torch, foveal
def ticks():
    stats = pathlib.Path("/proc/self/task").glob("*/stat")
    return {s.parent.name: int(s.read_text().rsplit(")")[-1].split()[11]) for s in stats}
torch.set_num_threads(2)
x = torch.randn(1, 1, 20000, 64).exp()
before = ticks()
foveal.attention(x[:, :, -2000:], foveal.KVIndex(x, x), threshold=0)
after = ticks()
print(sum(after[t] > before.get(t, 0) for t in after))
"""
    environment = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
    assert python("-c", code, **environment).stdout.split() == ["2"]


def test_tensors_need_no_transformers_and_a_session_none_of_the_toolkit(small_folder):
    code = f"""
import sys, foveal
foveal.KVIndex, foveal.attention
print("transformers" in sys.modules, foveal._native.kernel())
document = foveal.Document("a.txt", "Once upon a time. " * 100)
foveal.Session({str(small_folder)!r}, [document]).ask("Why?", max_new_tokens=2)
print(*sys.modules)
"""
    tensors, session = python("-c", code, FOVEAL_KERNEL="portable").stdout.splitlines()
    assert tensors == "False portable"
    assert "transformers" in session.split()  # This was a first run.
    assert not re.findall(TOOLKIT, session)


WARM_STARTS = {
    "ask": "run('ask a.txt -q Why? --max-new-tokens 2 --draft lookup --memory 50MB')",
    "best-of": "run('ask a.txt -q Why? --max-new-tokens 4 --best-of 3')",
    "chat": "sys.stdin = io.TextIOWrapper(io.BytesIO(b'Why?')); run('chat --max-new-tokens 2')",
    "batch": "run('batch jobs.jsonl -o results.jsonl')",
    "Session": "foveal.Session(MODEL, 'a.txt').ask('Why?', max_new_tokens=2, temperature=1)",
    "serve": """
from foveal.server.listen import Server
from starlette.testclient import TestClient

def one_request(server, sockets):
    messages = [{"role": "user", "content": "Why?"}]
    body = {"model": MODEL, "messages": messages, "max_tokens": 2, "logprobs": True}
    client = TestClient(server.config.app, "http://127.0.0.1")
    client.post("/v1/chat/completions", json=body).raise_for_status()

Server.run = one_request
run("serve --port 0")
""",
}


@pytest.mark.parametrize("command", WARM_STARTS)
def test_a_warm_start_imports_no_torch_transformers_or_toolkit(
    command, small_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("Once upon a time.")
    Path("jobs.jsonl").write_text('{"document": "a.txt", "question": "Why?", "max_new_tokens": 2}')
    foveal.Session(small_folder).read()
    code = f"""
import io, sys, foveal, foveal.cli
MODEL = {str(small_folder)!r}

def run(line):
    sys.argv = ["foveal", *line.split(), "--model", MODEL]
    assert foveal.cli.main() == 0

{WARM_STARTS[command]}
print("\\n", *sys.modules)
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
    modules = result.stdout.splitlines()[-1]
    assert "foveal.models.native" in modules.split()
    assert bool(re.findall(TOOLKIT, modules)) == (command == "best-of")
    slow = {"torch", "transformers", "foveal.hf", "huggingface_hub.file_download", "chardet"}
    assert not slow.union(["rich"] if command == "ask" else []) & set(modules.split())
