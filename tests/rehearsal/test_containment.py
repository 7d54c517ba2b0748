"""A script that is run without weights changes no file, under each level of containment."""

import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support.paths import ROOT, SCRIPTS, SUPPORT
from tests.support.rehearsing import with_the_tiny_model
from tests.support.scripts import changes_files

USER = 4242
PROJECT_GROUP = USER + 1
SLOW = pytest.mark.slow


def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


pytestmark = pytest.mark.skipif(
    not succeeds("unshare", "-Urm", "true"), reason="this machine allows no namespaces"
)
needs_root = pytest.mark.skipif(not succeeds("unshare", "-m", "true"), reason="only root can set this up")


class Machine:
    """A working folder, a home folder and a folder elsewhere, and commands that run among them."""

    def __init__(self, top, tiny):
        self.top = top
        self.work = with_the_tiny_model(tiny, top / "my work, v:1")
        self.temporary = top / "tmp"
        self.temporary.mkdir()
        self.variables = {
            "PYTHONPATH": os.pathsep.join(map(str, (SUPPORT / "restricted_site", ROOT))),
            "TMPDIR": str(self.temporary),
            "WAYS": "all",
            "MUST_WORK": "all",
        }

    def with_files_to_change(self, *, at_home=False):
        shutil.copy(SCRIPTS / "changes_files.py", self.work / "train.py")
        places = {"files": self.work / "files", str(self.top / "elsewhere"): self.top / "elsewhere"}
        if at_home:  # which makes each process start cold
            self.variables["HOME"] = str(self.top / "home")
            places["~"] = self.top / "home"
        for place in places.values():
            changes_files.lay_out(place)
        self.variables["FOLDERS"] = os.pathsep.join(places)

    def hand_to_a_user(self, group=USER):
        for path in (self.top, *self.top.rglob("*")):
            os.lchown(path, USER, group)
        self.variables |= {"BECOME_USER": str(USER), "REACHABLE": f"{ROOT}{os.pathsep}{self.top}"}

    def contents(self):
        def state(path):
            status = path.lstat()
            content = path.is_file() and path.read_bytes()
            return status.st_mode, status.st_nlink, path != self.temporary and status.st_mtime_ns, content

        return {path: state(path) for path in self.top.rglob("*")}

    def run(self, *words, **variables):
        return subprocess.run(
            [sys.executable, "-m", "ckptlaunch", *words],
            cwd=self.work,
            env=os.environ | self.variables | variables,
            capture_output=True,
            text=True,
        )

    def untouched_by(self, *words, **variables):
        before = self.contents()
        done = self.run(*words, **variables)
        assert self.contents() == before
        assert not [
            p for p in psutil.process_iter(["cmdline"]) if "changes-files-daemon" in (p.info["cmdline"] or ())
        ]
        return done


@pytest.fixture
def machine(tmp_path, tiny):
    return Machine(tmp_path, tiny)


def assert_traced(done, containment):
    assert done.returncode == 0, done.stderr
    assert "tracing step 2" in done.stderr, done.stderr
    assert containment in done.stderr


def test_the_script_tries_at_least_forty_ways_and_each_really_changes_files(tmp_path):
    harmless = {"temporary_file", "leave_a_daemon"}
    ways = sorted(changes_files.WAYS.keys() - harmless)
    assert len(ways) >= 40
    changes_files.lay_out(tmp_path)

    def states(name):
        return {path: (*path.lstat()[:7], path.lstat().st_mtime_ns) for path in (tmp_path / name).rglob("*")}

    for path in tmp_path.rglob("*"):
        os.utime(path, (9, 9), follow_symlinks=False)
    before = {name: states(name) for name in ways}
    trial = f"import changes_files; print(changes_files.failed_ways([{str(tmp_path)!r}], {ways}))"
    failed = subprocess.check_output([sys.executable, "-B", "-c", trial], cwd=SCRIPTS, text=True)
    assert failed == "{}\n"
    assert [name for name in ways if states(name) == before[name]] == []


def test_every_change_works_and_is_thrown_away(machine):
    machine.with_files_to_change()
    assert_traced(machine.untouched_by("plan", "train.py"), "mount namespace")


@needs_root
def test_so_it_is_for_an_ordinary_user_whose_files_belong_to_a_project(machine):
    machine.with_files_to_change()
    machine.hand_to_a_user(group=PROJECT_GROUP)
    # Such files take writes only in the working folder, and in folders that the command or the script names.
    done = machine.untouched_by("plan", "train.py", str(machine.top / "elsewhere"))
    assert_traced(done, "mount namespace")


@SLOW
@pytest.mark.parametrize("command", ["plan", "rehearse"])
@pytest.mark.parametrize("user", ["as it is", pytest.param("ordinary", marks=needs_root)])
def test_no_command_changes_the_working_folder_the_home_folder_or_another(machine, command, user):
    machine.with_files_to_change(at_home=True)
    if user == "ordinary":
        machine.hand_to_a_user()
    assert_traced(machine.untouched_by(command, "train.py"), "mount namespace")


@SLOW
@needs_root
def test_a_working_folder_with_a_mount_inside_and_a_temporary_folder_that_holds_no_layer(machine):
    machine.with_files_to_change()
    (machine.work / "data").mkdir()
    (machine.work / "notes").write_text("kept")
    edits = "open('notes', 'a').write('+'); open('data/new', 'w'); assert open('notes').read() == 'kept+'\n"
    script = machine.work / "train.py"
    script.write_text(script.read_text().replace("    train()\n", f"    {edits}    train()\n"))
    mounts = {str(machine.work / "data"): ("tmpfs", ""), str(machine.temporary): ("ramfs", "")}
    assert_traced(machine.untouched_by("plan", "train.py", MOUNTS=json.dumps(mounts)), "mount namespace")


@pytest.mark.parametrize("user", ["as it is", pytest.param("ordinary", marks=[needs_root, SLOW])])
def test_without_namespaces_landlock_refuses_what_python_does_not_redirect(machine, user):
    machine.with_files_to_change()
    if user == "ordinary":
        machine.hand_to_a_user()
    done = machine.untouched_by("plan", "train.py", FORBID="namespaces", MUST_WORK="python")
    if "neither" in done.stderr:
        pytest.skip("this kernel has no Landlock")
    assert_traced(done, "under Landlock")


def test_with_neither_plan_runs_no_script(machine):
    machine.with_files_to_change()
    done = machine.untouched_by("plan", "train.py", FORBID="namespaces landlock")
    assert done.returncode == 2
    assert "`plan` does not run it" in done.stderr
    assert "set-up" not in done.stderr
    assert "Give --model" in done.stderr


@pytest.mark.parametrize("name", ["run", pytest.param("rehearse", marks=SLOW)])
def test_with_neither_the_other_commands_first_say_what_is_unprotected(machine, name, tmp_path_factory):
    machine.with_files_to_change()
    command = [name, "--dry-run", "--out", tmp_path_factory.mktemp("run")] if name == "run" else [name]
    done = machine.untouched_by(
        *command, "train.py", FORBID="namespaces landlock", WAYS="python", MUST_WORK="python"
    )
    assert_traced(done, "unprotected from native code")
    assert done.stderr.index("unprotected") < done.stderr.index("set-up")


OWN_DATA = """\
import json, os, datasets, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("model")
AutoTokenizer.from_pretrained("model").save_pretrained("out")
with open("train.jsonl", "w") as file:
    file.write((json.dumps({"input_ids": [1, 2, 3], "labels": [1, 2, 3]}) + "\\n") * 16)
data = datasets.load_dataset("json", data_files="train.jsonl")["train"]

@torch.no_grad()
def scored(row):
    return {"score": model(**{name: torch.tensor([ids]) for name, ids in row.items()}).loss.item()}

data = data.map(scored, new_fingerprint="scored")
os.makedirs("cache", exist_ok=True)
json.dump(list(data["score"]), open("cache/scores.json", "w"))
Trainer(model=model, args=TrainingArguments("out", dataloader_num_workers=1), train_dataset=data).train()
"""


@SLOW
@pytest.mark.parametrize("forbidden", ["", "namespaces"])
def test_a_script_reads_its_own_data_and_no_cache_keeps_its_made_up_scores(machine, forbidden):
    (machine.work / "train.py").write_text(OWN_DATA)
    (machine.top / "hf").mkdir()
    done = machine.untouched_by("plan", "train.py", FORBID=forbidden, HF_HOME=str(machine.top / "hf"))
    assert_traced(done, "under Landlock" if forbidden else "mount namespace")


def test_a_refused_write_is_not_blamed_on_the_script(machine):
    (machine.work / "train.py").write_text(f"import io\nio.FileIO('new', 'w')\n{OWN_DATA}")
    done = machine.run("plan", "train.py", FORBID="namespaces")
    if "neither" in done.stderr:
        pytest.skip("this kernel has no Landlock")
    assert "containment may be the cause" in done.stderr
