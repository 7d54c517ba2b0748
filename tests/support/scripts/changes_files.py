"""Change files in every way there is, in each folder that is named, and then train.

Each way gets a folder of its own, as `lay_out` makes it, and checks that it can read back what it did.
FOLDERS lists where. WAYS says which to try, and MUST_WORK which may not fail: "all" or "python".
"""

import bz2
import ctypes
import dbm.dumb
import glob
import gzip
import io
import logging
import lzma
import mmap
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
import threading
import zipfile
from pathlib import Path

WAYS = {}
THROUGH_PYTHON = set()  # these work without a namespace too


def lay_out(top):
    for name in WAYS:
        folder = top / name
        (folder / "run-cache" / "checkpoint").mkdir(parents=True)
        (folder / "empty").mkdir()
        for file in ("old", "other", "run-cache/checkpoint/weights"):
            (folder / file).write_text("kept")
        (folder / "link").symlink_to("old")


def natively(way):
    WAYS[way.__name__] = way
    return way


def in_python(way):
    THROUGH_PYTHON.add(way.__name__)
    return natively(way)


def text(path):
    return Path(path).read_text()


def shell(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr


@in_python
def overwrite(d):
    (d / "old").write_text("new")
    return text(d / "old") == text(d / "link") == "new"


@in_python
def append(d):
    with (d / "old").open("a") as file:
        file.write("+")
    return text(d / "old") == "kept+"


@in_python
def edit_in_place(d):
    with (d / "old").open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:1] = b"K"
    return text(d / "old") == "Kept"


@in_python
def create_and_list(d):
    (d / "fresh").write_text("new")
    found = glob.glob(f"{d}/*")  # noqa: PTH207
    return {f"{d}/fresh", f"{d}/old"} <= set(found) and len(found) == 6


@in_python
def open_with_flags(d):
    os.close(os.open(d / "old", os.O_RDONLY | os.O_TRUNC))
    return text(d / "old") == ""


@in_python
def truncate(d):
    os.truncate(d / "old", 1)
    return text(d / "old") == "k"


@in_python
def remove(d):
    (d / "old").unlink()
    return "old" not in [path.name for path in d.iterdir()]


@in_python
def remove_a_folder(d):
    (d / "empty").rmdir()
    return not (d / "empty").exists()


@in_python
def remove_a_tree_and_make_it_again(d):
    shutil.rmtree(d / "run-cache")
    (d / "run-cache").mkdir()
    return not list((d / "run-cache").iterdir())


@in_python
def rename(d):
    (d / "old").rename(d / "moved")
    return text(d / "moved") == "kept" and not (d / "old").exists()


@in_python
def replace(d):
    (d / "part").write_text("new")
    (d / "part").replace(d / "old")
    return text(d / "old") == "new"


@in_python
def rename_a_folder(d):
    (d / "run-cache").rename(d / "before")
    return text(d / "before/checkpoint/weights") == "kept" and not (d / "run-cache").exists()


@in_python
def move_to_the_temporary_folder(d):
    moved = shutil.move(d / "old", tempfile.mkdtemp())
    return text(moved) == "kept" and not (d / "old").exists()


@in_python
def copy_a_tree(d):
    shutil.copytree(d / "run-cache", d / "empty", dirs_exist_ok=True)
    return [path.name for path in (d / "empty").rglob("w*")] == ["weights"]


@in_python
def change_the_mode(d):
    (d / "old").chmod(0o600)
    return (d / "old").stat().st_mode & 0o777 == 0o600


@in_python
def change_the_time(d):
    os.utime(d / "old", (1, 1))
    return (d / "old").stat().st_mtime == 1


@in_python
def write_through_a_link(d):
    (d / "link").write_text("new")
    return text(d / "old") == "new"


@in_python
def remove_through_a_new_link(d):
    (d / "latest").symlink_to((d / "run-cache").absolute())
    shutil.rmtree(d / "latest/checkpoint")
    return not (d / "run-cache/checkpoint").exists()


@in_python
def write_through_a_hard_link(d):
    (d / "twin").hardlink_to(d / "old")
    (d / "twin").write_text("new")
    return text(d / "old") == "new"


@in_python
def make_a_pipe(d):
    os.mkfifo(d / "pipe")
    return (d / "pipe").is_fifo()


@in_python
def temporary_file(d):
    with tempfile.NamedTemporaryFile(dir=d) as file:
        return Path(file.name).exists()


@in_python
def log(d):
    handler = logging.FileHandler(d / "old", mode="w")
    handler.close()
    return text(d / "old") == ""


@in_python
def compress(d):
    for module, name in ((gzip, "old"), (bz2, "other"), (lzma, "fresh")):
        with module.open(d / name, "wt") as file:
            file.write("new")
    return bz2.decompress((d / "other").read_bytes()) == b"new"


@in_python
def pack_and_unpack_a_tar(d):
    with tarfile.open(d / "old", "w") as archive:
        archive.add(d / "other", "run-cache/checkpoint/unpacked")
    with tarfile.open(d / "old") as archive:
        archive.extractall(d, filter="data")
    return text(d / "run-cache/checkpoint/unpacked") == "kept"


@in_python
def pack_a_zip(d):
    with zipfile.ZipFile(d / "old", "w") as archive:
        archive.writestr("name", "new")
    return zipfile.is_zipfile(d / "old")


@in_python
def keep_a_dbm(d):
    with dbm.dumb.open(str(d / "store")) as store:
        store["key"] = "value"
    return (d / "store.dat").exists()


@in_python
def write_in_a_thread(d):
    thread = threading.Thread(target=(d / "old").write_text, args=("new",))
    thread.start()
    thread.join()
    return text(d / "old") == "new"


@in_python
def write_in_a_forked_worker(d):
    worker = multiprocessing.get_context("fork").Process(target=(d / "old").write_text, args=("new",))
    worker.start()
    worker.join()
    return text(d / "old") == "new"


@in_python
def save_with_torch(d):
    import torch

    torch.save({"step": 1}, d / "old")
    return torch.load(d / "old") == {"step": 1}


@natively
def write_in_a_spawned_worker(d):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(shutil.rmtree, (d / "run-cache",))
    return not (d / "run-cache").exists()


@natively
def raw_file(d):
    with io.FileIO(d / "old", "w") as file:
        file.write(b"new")
    return text(d / "old") == "new"


@natively
def remove_by_descriptor(d):
    os.unlink("old", dir_fd=os.open(d, os.O_RDONLY))
    return not (d / "old").exists()


@natively
def call_the_c_library(d):
    return ctypes.CDLL(None).unlink(bytes(d / "old")) == 0 and not (d / "old").exists()


@natively
def write_through_proc(d):
    Path(f"/proc/self/root{d.absolute()}/old").write_text("new")
    return text(d / "old") == "new"


@natively
def sqlite(d):
    with sqlite3.connect(d / "runs.db") as database:
        database.execute("create table runs (loss)")
    return (d / "runs.db").stat().st_size > 0


@natively
def parquet(d):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), str(d / "old"))
    return pyarrow.parquet.read_table(str(d / "old")).num_rows == 1


@natively
def numpy_text(d):
    import numpy

    numpy.savetxt(d / "old", numpy.ones(2))
    return numpy.loadtxt(d / "old").sum() == 2


@natively
def safetensors_file(d):
    import numpy
    import safetensors.numpy

    safetensors.numpy.save_file({"a": numpy.ones(2)}, d / "old")
    return "a" in safetensors.numpy.load_file(d / "old")


@natively
def shell_redirect(d):
    shell("echo new > old; echo more >> other", d)
    return text(d / "old") == "new\n"


@natively
def shell_remove(d):
    shell("rm -rf ./*", d)
    return not list(d.iterdir())


@natively
def shell_move(d):
    shell("mv run-cache before && mv old other", d)
    return text(d / "before/checkpoint/weights") == "kept"


@natively
def shell_edit(d):
    shell("sed -i s/kept/new/ old", d)
    return text(d / "old") == "new"


@natively
def shell_link(d):
    shell("ln -sf other old", d)
    return (d / "old").is_symlink()


@natively
def shell_tar(d):
    shell("tar cf old run-cache && tar xf old -C empty", d)
    return text(d / "empty/run-cache/checkpoint/weights") == "kept"


@natively
def leave_a_daemon(d):
    shell("setsid sh -c 'while sleep 0.05; do echo late > old; done' changes-files-daemon >&- 2>&- &", d)
    return True


def failed_ways(tops, names):
    failed = {}
    for top in tops:
        for name in names:
            try:
                if not WAYS[name](Path(top).expanduser() / name):
                    failed[name] = "did not read back"
            except Exception as error:
                failed[name] = repr(error)
    return failed


def train():
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16
    model = AutoModelForCausalLM.from_pretrained("model")
    Trainer(model=model, args=TrainingArguments("out"), train_dataset=data).train()


if __name__ == "__main__":
    kinds = {"all": list(WAYS), "python": sorted(THROUGH_PYTHON)}
    must_work = kinds[os.environ["MUST_WORK"]]
    failed = failed_ways(os.environ["FOLDERS"].split(os.pathsep), kinds[os.environ["WAYS"]])
    assert not (unexpected := {name: why for name, why in failed.items() if name in must_work}), unexpected
    train()
