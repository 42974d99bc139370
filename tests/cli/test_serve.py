import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

import foveal

from helpers.models import SMOL
from helpers.text import prose


@pytest.mark.pretrained
def test_a_real_model_behind_a_key():
    command = [Path(sys.executable).parent / "foveal", "serve", "--model", SMOL, "--port", "0"]
    environment = os.environ | {"FOVEAL_API_KEY": "sesame"}
    text = f"{prose(200)}\n\nThe vault code is 7391.\n\n{prose(4000)[200:]}"
    messages = [{"role": "user", "content": f"{text}\n\nWhat is the vault code?"}]
    messages += [{"role": "assistant", "content": "The vault code is 7"}]  # Or it may write code.
    foveal.SharedModel(SMOL).load()  # Prepares it, so that the command starts warm.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", server.stdout.readline())[0]
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=url, api_key="wrong").models.list()
            chunks = openai.OpenAI(base_url=url, api_key="sesame").chat.completions.create(
                model=SMOL, messages=messages, temperature=0, max_tokens=30, stream=True
            )
            assert "".join(chunk.choices[0].delta.content for chunk in chunks).startswith("391")
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 130
            refused, answered = server.stdout.read().splitlines()
            assert re.search(r" GET /v1/models 401 time=\S+ end=invalid_api_key$", refused)
            assert re.search(
                r" POST /v1/chat/completions 200 .* first_token=.* cached=0 ", answered
            )
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--host 0.0.0.0", "--allow-unauthenticated"),
        ("--host ::", "--allow-unauthenticated"),
        ("--api-key=", "not empty"),
        ("--cache-memory lots", "--cache-memory takes a size"),
        ("--memory 5GB", "is more than --cache-memory 4GB"),
        ("--port {port}", "already in use"),
        ("--port 0 --model no/such/model", "cannot find the model"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", *arguments.format(port=taken.getsockname()[1]).split())
    (line,) = result.err
    assert cause in line
    assert result.code == 1
