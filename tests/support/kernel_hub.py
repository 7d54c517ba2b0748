"""A stand-in for the hub's kernel repositories, on loopback."""

import contextlib
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from tests.support.paths import SUPPORT

_COMMIT = "1" * 40
_VERSIONS = range(1, 10)
_FOR_ANY_MACHINE = "build/torch-universal"
_FOR_ANOTHER_TORCH = "build/torch20-cxx11-cu118-x86_64-linux"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        body = self._body(unquote(urlsplit(self.path).path).strip("/").split("/"))
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", _COMMIT)
        self.end_headers()
        return body

    def _body(self, path):
        match path:
            case ["kernels", _, repository, "resolve", _, *parts]:
                name = "/".join(parts)
                if self.command == "GET":
                    self.server.downloads.append(f"{repository}/{name}")
                return self._files(repository).get(name)
            case ["api", "organizations", name, "overview"]:
                answer = {"name": name, "trustedKernelPublisher": True}
            case ["api", "kernels", _, _, "refs"]:
                branches = [{"name": f"v{n}", "ref": f"v{n}", "targetCommit": _COMMIT} for n in _VERSIONS]
                answer = {"branches": branches, "converts": [], "tags": []}
            case ["api", "kernels", _, repository, "tree", _, "build"]:
                answer = [{"type": "directory", "path": self._build(repository), "oid": _COMMIT}]
            case ["api", "kernels", _, repository, "tree", _]:
                answer = [
                    {"type": "file", "path": name, "size": len(text), "oid": hashlib.sha1(text).hexdigest()}
                    for name, text in self._files(repository).items()
                ]
            case ["api", "kernels", owner, repository, "revision", _]:
                answer = {"id": f"{owner}/{repository}", "sha": _COMMIT}
            case _:
                return None
        return json.dumps(answer).encode()

    def _build(self, repository):
        return _FOR_ANOTHER_TORCH if repository in self.server.without_a_build else _FOR_ANY_MACHINE

    def _files(self, repository):
        metadata = {
            "name": repository,
            "id": f"_{repository.replace('-', '_')}_stand_in",
            "version": 1,
            "license": "Apache-2.0",
            "python-depends": [],
            "backend": {"type": "cuda"},
        }
        build = self._build(repository)
        return {
            f"{build}/metadata.json": json.dumps(metadata).encode(),
            f"{build}/__init__.py": (SUPPORT / "kernel_layers.py").read_bytes(),
        }

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def kernel_hub(cache, without_a_build=()):
    """Meanwhile each new process has this hub, and `cache` for its files. Yields the list of what is downloaded."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.downloads, server.without_a_build = [], without_a_build
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HOME": str(cache),
            "no_proxy": "127.0.0.1",
        }
        try:
            with mock.patch.dict(os.environ, variables):
                yield server.downloads
        finally:
            server.shutdown()
