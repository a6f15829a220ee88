"""A stand-in for the Hugging Face hub on loopback, with an empty cache of its own."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from transformers.utils import hub as transformers_hub

from vtssl.network.towers import hub, layouts


class Hub(ThreadingHTTPServer):
    """`state` is "up", "down" (it hangs up) or "silent" (it never answers). A mirror's 404 has no headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.state, self.requests = f"http://127.0.0.1:{self.server_port}", "up", []
        self.repositories, self.closing, self.is_mirror = {}, threading.Event(), False

    def publish(self, repository, folder, branch="main"):
        """Makes a folder's files the newest commit of a branch, and returns that commit."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.repositories.setdefault(repository, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit

    def new_process(self):
        """Makes vtssl forget what it has learned about the hub."""
        for memory in (hub._commits, hub._loaded, hub._paused_until, layouts._known):
            memory.clear()
        self.requests.clear()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        server.requests.append(path)
        if server.state != "up":
            server.closing.wait(60 if server.state == "silent" else 0)
            return None
        pattern = r"(/api/models)?/(.+?)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?"
        api, repository, verb, revision, file = (unquote(part or "") for part in re.fullmatch(pattern, path).groups())
        if repository not in server.repositories:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in server.repositories[repository]:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = server.repositories[repository][revision or "main"]
        if api and verb != "tree":
            about = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._answer(200, {}, json.dumps(about).encode())
        if api and not file:
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files]
            return self._answer(200, {}, json.dumps(tree).encode())
        if file not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file])

    do_HEAD = do_GET

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        headers = {} if status == 404 and self.server.is_mirror else headers
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub(cache):
    """Points this process, and those that it starts, at a new `Hub`."""
    with Hub() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        patch.setenv("HF_ENDPOINT", server.url)
        patch.setenv("HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}")
        # These two were made with the usual endpoint.
        patch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        patch.setattr(transformers_hub, "_hf_api", None, raising=False)
        server.new_process()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            server.new_process()
