"""A Hub, and a Hub's cache, of the tests' own."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants


def cache_as(cache, name, folder, commit="a" * 40):
    """Lays out a folder's files as a download of `name` would, and returns the snapshot."""
    repository = cache / f"models--{name.replace('/', '--')}"
    snapshot = repository / "snapshots" / commit
    for place in (snapshot, repository / "blobs", repository / "refs"):
        place.mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():
        blob = repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
        if not blob.exists():
            blob.write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs" / "main").write_text(commit)
    return snapshot


@contextmanager
def serving(tmp_path, monkeypatch, is_versioned=False):
    """The folder that a Hub on loopback serves as us/model. Also yields the requests.

    is_versioned: whether a change in its files' sizes is a new commit
    """
    folder, requests = tmp_path / "repository", []
    folder.mkdir()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            files = {x.relative_to(folder).as_posix(): x for x in folder.rglob("*.*")}
            sizes = sorted((name, file.stat().st_size) for name, file in files.items())
            commit = hashlib.sha1(str(sizes).encode()).hexdigest() if is_versioned else "a" * 40
            name, status, body = self.path.partition("/resolve/")[2].partition("/")[2], 200, b""
            if self.path.startswith("/api/models/us/model/tree/"):
                entries = [{"type": "file", "path": x, "size": 1, "oid": "0"} for x in files]
                body = json.dumps(entries).encode()
            elif name in files and "/us/model/" in self.path:
                body = files[name].read_bytes()
            else:
                status = 404
            self.send_response(status)
            if status == 404 and "/us/model/" in self.path:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        # Both libraries keep a client, which remembers the endpoint that it was made with.
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, requests
        server.shutdown()
