"""Keep what a rehearsal has downloaded into the Hugging Face hub's cache, and nothing else.

That cache names each file after a hash of its content, so a download can be told from anything that the script made.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ckptlaunch.rehearsal.containment.scratch import Scratch

_COMMIT = re.compile(rb"[0-9a-f]{40}")
_SHA256_DIGITS = 64


def hub_cache(variables: Mapping[str, str] = os.environ) -> Path:
    """The folder that huggingface_hub will choose, found before that library is imported."""
    home = variables.get("HF_HOME") or f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.realpath(os.path.expanduser(os.path.expandvars(folder))))  # noqa: PTH111  it never raises


def use_a_twin_of_the_hub_cache(scratch: Scratch) -> None:
    """Points the hub's client at a tree of links to the real cache, to which it can add."""
    with contextlib.suppress(OSError):  # there is none yet, or a part of it is another user's
        shutil.copytree(hub_cache(), scratch.hub_cache, ignore=_locks, copy_function=_link)
    os.environ["HF_HUB_CACHE"] = str(scratch.hub_cache)


def _locks(folder: str, names: list[str]) -> list[str]:
    return [".locks"]


def _link(source: str, target: str) -> None:
    Path(target).symlink_to(source)


def keep_downloads(scratch: Scratch, cache: Path) -> None:
    """Adds to the real cache the downloads that it lacks. Nothing in it is replaced or removed."""
    for twin in (scratch.twin(cache), scratch.hub_cache):
        for repository in twin.glob("*--*"):
            with contextlib.suppress(OSError):  # the real run can download it again
                _keep_repository(repository, cache / repository.name)


def _keep_repository(twin: Path, real: Path) -> None:
    for pointer in twin.glob("snapshots/*/**/*"):
        kept = real / pointer.relative_to(twin)
        if not pointer.is_symlink() or os.path.lexists(kept):
            continue
        blob = real / "blobs" / pointer.readlink().name
        if blob.is_file() or _keep_blob(twin / "blobs" / blob.name, blob):
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.symlink_to(os.path.relpath(blob, kept.parent))
    for reference in filter(Path.is_file, twin.glob("refs/**/*")):
        kept = real / reference.relative_to(twin)
        commit = reference.read_bytes()
        if (
            not kept.exists()
            and _COMMIT.fullmatch(commit)
            and (real / "snapshots" / commit.decode()).is_dir()
        ):
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_bytes(commit)


def _keep_blob(twin: Path, real: Path) -> bool:
    if not (twin.is_file() and _hash_of(twin) == twin.name):
        return False
    real.parent.mkdir(parents=True, exist_ok=True)
    partial = real.with_name(f"{real.name}.{os.getpid()}.incomplete")
    try:
        shutil.copyfile(twin, partial)
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)
    return True


def _hash_of(blob: Path) -> str:
    """The SHA-256 that names a large file, or git's hash of a small one."""
    if len(blob.name) == _SHA256_DIGITS:
        digest = hashlib.sha256()
    else:
        digest = hashlib.sha1(f"blob {blob.stat().st_size}\0".encode(), usedforsecurity=False)
    with blob.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()
