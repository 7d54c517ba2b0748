"""What the hub's client downloads in a rehearsal is kept, and nothing else that happens in its cache."""

import hashlib
import http.server
import os
import subprocess
import sys
import threading

import pytest

from tests.support.paths import ROOT, SUPPORT

COMMIT = "c0" * 20
FILES = {"small.json": b"{}", "data/large.bin": b"large" * 100}

SCRIPT = """\
import os, shutil, sys
from pathlib import Path

from ckptlaunch.rehearsal.containment.levels import contain
from ckptlaunch.rehearsal.containment.scratch import Scratch

print(contain(Scratch(Path(sys.argv[1])), [], 2**30).level)
from huggingface_hub import hf_hub_download

assert Path(hf_hub_download("us/old", "small.json")).read_text() == "{}"
shutil.rmtree(Path(hf_hub_download("us/old", "small.json")).parents[2])
Path(hf_hub_download("us/edited", "small.json")).write_text("made up")
for name in ("small.json", "data/large.bin"):
    path = Path(hf_hub_download("us/new", name))
    assert os.system(f"test -s {path}") == 0
path.with_name("scores.json").write_text("made up")
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        content = FILES[name]
        git_hash = hashlib.sha1(b"blob %d\0%s" % (len(content), content))
        digest = hashlib.sha256(content) if "large" in name else git_hash
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", digest.hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.skipif(sys.platform != "linux", reason="the levels are forbidden through seccomp")
@pytest.mark.parametrize("forbidden", ["", "namespaces", "namespaces landlock"])
def test_only_downloads_outlive_a_rehearsal(tmp_path, endpoint, forbidden):
    from ckptlaunch.rehearsal.containment.downloads import keep_downloads
    from ckptlaunch.rehearsal.containment.scratch import new_scratch

    cache = tmp_path / "hub"
    variables = os.environ | {
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_ENDPOINT": endpoint,
        "NO_PROXY": "127.0.0.1",
        "PYTHONPATH": os.pathsep.join(map(str, (SUPPORT / "restricted_site", ROOT))),
        "FORBID": forbidden,
    }

    def python(code, *arguments, **more):
        command = [sys.executable, "-c", code, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=variables | more, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    python("from huggingface_hub import hf_hub_download as get; get('us/old', 'small.json')")
    with new_scratch() as scratch:
        python(SCRIPT, scratch.path)
        keep_downloads(scratch, cache)

    files = (path for path in cache.glob("*/snapshots/*/**/*") if not path.is_dir())
    assert {str(path.relative_to(cache)): path.read_bytes() for path in files} == {
        f"models--us--old/snapshots/{COMMIT}/small.json": FILES["small.json"],
        **{f"models--us--new/snapshots/{COMMIT}/{name}": content for name, content in FILES.items()},
    }
    from huggingface_hub import try_to_load_from_cache

    assert try_to_load_from_cache("us/new", "data/large.bin", cache_dir=cache).endswith("large.bin")
