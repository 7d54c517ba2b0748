"""No code writes or prints past the filter for secrets.

Files go through `common/writing.py`. A command's `sys.stdout` and `sys.stderr` are filters, and a child's output is
read by its parent. Every other way out is found here in the source, and must be listed with the reason why it is safe.
"""

import ast
import re
from fnmatch import fnmatch

import click
import pytest

from ckptlaunch.__main__ import run
from ckptlaunch.cli import main
from tests.project.test_structure import TREES
from tests.support.commands import cli

TOKEN = "hf_" + "x" * 34
PRIVATE = "a child's request or answer, in a private folder that is deleted"
SAFE = {
    "common/writing.py:*": "the filter for files",
    "common/secrets/*": "the filter itself",
    "launch/output.py:_show": "text from a Hider",
    "launch/folder_lock.py:claimed": "the file is handed to Log, which filters",
    "launch/guardian.py:*": "the launcher shares the guardian's pipes, which OutputRelay reads",
    "launch/agent.py:_run_lone_rank": "the rank shares those pipes too",
    "launch/process.py:_pass_on_signals": "a signal's number, to a pipe",
    "cli/system_errors.py:*": "the null device",
    "data/child/text_files.py:*": "the user's own rows, in a private folder that is deleted",
    "models/trace_process.py:*": PRIVATE,
    "models/ship_traces.py:main": "the traces of the catalogue, which hold nothing of a user's",
    "weightless/__main__.py:main": PRIVATE,
    "rehearsal/child_process.py:_rehearse": PRIVATE,
    "rehearsal/child/parent.py:__init__": PRIVATE,
    "rehearsal/containment/*": "the script's own files and downloads, and the kernel's settings",
    "runtime/collator_trial.py:*": "a fork's answer, to a pipe",
    "runtime/host_copies.py:*": "weights",
    "runtime/sharded_checkpoints.py:_gather_on_disk": "weights",
    "runtime/shared_tensors.py:*": "weights",
    "runtime/whole_weights.py:*": "weights",
    "selftest/tiny_weights.py:write_model": "random weights",
}

WRITES = re.compile(
    r".*\.(write_text|write_bytes|write_hidden|save_file|FileHandler|basicConfig|FileIO)"
    r"|os\.(p?writev?|system|dup2|exec\w+|spawn\w+|posix_spawnp?)|(json|pickle)\.dump|torch\.save"
    r"|shutil\.(copy\w*|move)|tempfile\.(\w*TemporaryFile|mkstemp)|_replace|_print_as_it_is"
)
RAW_STREAMS = re.compile(
    r"sys\.__std(out|err)__|sys\.std(out|err)\.(buffer|_stream)|click\.get_binary_stream"
)
STARTS_A_PROCESS = re.compile(r"(subprocess|psutil)\.(Popen|run|call|check_call|check_output)")


def is_a_way_out(node, imported):
    if isinstance(node, ast.Attribute):
        return bool(RAW_STREAMS.fullmatch(ast.unparse(node)))
    if not isinstance(node, ast.Call):
        return False
    called = ast.unparse(node.func)
    name = imported.get(called, called)
    keywords = {keyword.arg: keyword.value for keyword in node.keywords}
    if STARTS_A_PROCESS.fullmatch(name):
        return not ("capture_output" in keywords or {"stdout", "stderr"} <= keywords.keys())
    if name == "os.open":
        return bool(re.search("O_WRONLY|O_RDWR", ast.unparse(node)))
    if re.fullmatch(r"(.*\.)?(fd)?open", name):
        arguments = [*node.args[:2], keywords.get("mode")]
        texts = [str(argument.value) for argument in arguments if isinstance(argument, ast.Constant)]
        return any(re.fullmatch("[rbt]*[wax+]+[bt+]*", text) for text in texts)
    return bool(WRITES.fullmatch(name))


def ways_out(tree):
    """The names of the functions that write a file, use a raw stream, or let a child print."""
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("ckptlaunch")
        for alias in node.names
    }

    def within(node, function):
        if is_a_way_out(node, imported):
            yield function
        for child in ast.iter_child_nodes(node):
            yield from within(child, node.name if isinstance(node, ast.FunctionDef) else function)

    return set(within(tree, "<module>"))


@pytest.mark.parametrize(
    "line",
    [
        "path.write_text(text)",
        "open(path, 'w')",
        "path.open(mode='ab')",
        "os.write(1, data)",
        "json.dump(value, file)",
        "from shutil import copy; copy(a, b)",
        "print(text, file=sys.__stderr__)",
        "sys.stdout.write_hidden(text)",
        "subprocess.run(command, stdout=PIPE)",
    ],
)
def test_the_scan_sees_a_way_out(line):
    assert ways_out(ast.parse(line))


def test_every_way_out_is_known_to_be_safe():
    found = {f"{module}:{function}" for module, tree in TREES.items() for function in ways_out(tree)}
    assert {place for place in found if not any(fnmatch(place, pattern) for pattern in SAFE)} == set()
    assert [pattern for pattern in SAFE if not any(fnmatch(place, pattern) for place in found)] == []


def test_whatever_a_command_prints_is_filtered(monkeypatch):
    def careless():
        print("print", TOKEN)
        click.echo(f"echo {TOKEN}", err=True)
        raise click.UsageError(TOKEN)

    monkeypatch.setattr(main.get_command(click.Context(main), "gpus"), "callback", careless)
    output = cli("gpus").output
    assert TOKEN not in output
    assert output.count("<hidden>") == 3


def test_the_traceback_of_a_bug_is_filtered(monkeypatch):
    monkeypatch.setattr(main.get_command(click.Context(main), "gpus"), "callback", lambda: {}[TOKEN])
    monkeypatch.setattr("sys.argv", ["ckptlaunch", "gpus"])
    monkeypatch.setattr("gc.set_threshold", lambda _: None)
    with pytest.raises(SystemExit, match="KeyError: '<hidden>'"):
        run()
