"""Every patch of a library goes through common/patching.py, and every name that is patched exists.

The patches are read from the source, so those on a path that no test takes are checked too. To try another release
of a library, put it first on PYTHONPATH and run this file.
"""

import ast
import importlib

import pytest

from ckptlaunch.common import patching
from ckptlaunch.libraries.versions import installed_has
from tests.support.paths import ROOT

PATCHING = "ckptlaunch.common.patching"
TAKE_TARGETS = {"around", "replace", "decorate", "look_up"}
TAKE_NO_TARGET = {"MissingNameError", "Function", "swap"}
PROCESS_STATE = {"sys.argv", "sys.modules", "sys.path", "os.environ"}  # these are meant to be written to


def package_sources():
    """The source of each module but common/patching.py, by the module's name."""
    sources = {}
    for path in sorted((ROOT / "ckptlaunch").rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        sources[module] = path.read_text(encoding="utf-8")
    del sources[PATCHING]
    return sources


def parse(source):
    """Parses a module, and gives each node a link to its parent."""
    tree = ast.parse(source)
    tree.parent = None
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            child.parent = node
    return tree


def applies_to_installed_release(node):
    """Follows each `if installed_has("feature"):` that stands around a node."""
    while node.parent is not None:
        match node.parent:
            case ast.If(test=ast.Call(func=ast.Name("installed_has"), args=[ast.Constant(feature)]) as test):
                if node is not test and (node in node.parent.body) != installed_has(feature):
                    return False
        node = node.parent
    return True


def text_of(node, tree):
    """Evaluates a string that is written out, or is made of the module's own constants."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(parts):
            return "".join(text_of(part, tree) for part in parts)
        case ast.FormattedValue(value):
            return text_of(value, tree)
        case ast.Name(name) if name.isupper():
            for statement in tree.body:
                if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
                    return text_of(statement.value, tree)
    pytest.fail(f"Line {node.lineno}: write the target `{ast.unparse(node)}` out, or make it a constant.")


def patched_names(source):
    """Lists a module's targets. Any use of `patching` that could hide one fails the test."""
    tree = parse(source)
    targets = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names) | ast.ImportFrom(names=names):
                for alias in names:
                    assert alias.name != PATCHING, f"Line {node.lineno}: import it from ckptlaunch.common."
                    if alias.name == "patching":
                        assert alias.asname is None, f"Line {node.lineno}: keep the name `patching`."
                    if getattr(node, "module", None) == PATCHING:
                        assert alias.name in TAKE_NO_TARGET, (
                            f"Line {node.lineno}: call it through `patching`."
                        )
            case ast.Name("patching", parent=ast.Attribute(attr=name)) if name in TAKE_NO_TARGET:
                pass
            case ast.Name("patching", parent=ast.Attribute(attr=name, parent=ast.Call() as call)) if (
                name in TAKE_TARGETS and call.func is node.parent
            ):
                written = [text_of(argument, tree) for argument in call.args]
                if applies_to_installed_release(call):
                    targets += written
            case ast.Name("patching"):
                pytest.fail(f"Line {node.lineno}: call `patching`'s functions directly.")
    return targets


def root_name(node):
    """The name that `a.b[c].d` or `vars(a)[b]` starts from."""
    match node:
        case ast.Name(name):
            return name
        case (
            ast.Attribute(value) | ast.Subscript(value) | ast.Call(ast.Name("vars" | "getattr"), [value, *_])
        ):
            return root_name(value)
        case ast.Call(ast.Name("import_module") | ast.Attribute(attr="import_module")):
            return "importlib"
    return None


def imported_names(tree):
    """The names that a module imports, and those that it then binds to them or to their attributes."""
    names = {"importlib"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names |= {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=value):
                values = [value]
            case ast.For(ast.Name(name), ast.Tuple(values) | ast.List(values)):
                pass
            case _:
                continue
        if any(root_name(value) in names for value in values):
            names.add(name)
    return names


def other_patches(source):
    """Lists the code that changes something imported, other than through `patching`."""
    tree = ast.parse(source)
    imported = imported_names(tree)
    found = []
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                changed = node
            case ast.Subscript(changed, ctx=ast.Store() | ast.Del()):
                pass
            case ast.Call(ast.Name("setattr" | "delattr"), [changed, *_]):
                pass
            case ast.Import() | ast.ImportFrom() if "mock" in ast.unparse(node):
                found.append(ast.unparse(node))
                continue
            case _:
                continue
        if root_name(changed) in imported and ast.unparse(changed) not in PROCESS_STATE:
            found.append(ast.unparse(node))
    return found


def test_every_patched_name_exists_in_the_installed_libraries():
    resolved = set()
    missing = []
    for module, source in package_sources().items():
        targets = patched_names(source)
        if targets:
            importlib.import_module(module)  # what it imports from a library can move too
        for target in targets:
            try:
                patching.resolve(target)
                resolved.add(target)
            except patching.MissingNameError as error:
                missing.append(f"{module}: {error}")
    assert not missing, "\n".join(missing)
    assert "accelerate:Accelerator.prepare" in resolved


def test_no_library_is_patched_in_another_way():
    found = {module: other_patches(source) for module, source in package_sources().items()}
    assert {module: patches for module, patches in found.items() if patches} == {}


def test_a_patch_counts_only_for_the_releases_that_it_is_gated_to():
    source = """
_MODULE = "torch.nn"
if installed_has("version_5_arguments"):
    patching.replace(f"{_MODULE}:New", by=None)
else:
    patching.replace("torch.nn:Old", by=None)
"""
    assert patched_names(source) == ["torch.nn:New"]


@pytest.mark.parametrize(
    "source",
    [
        "from ckptlaunch.common.patching import around",
        "from ckptlaunch.common import patching as p",
        "import ckptlaunch.common.patching",
        "wrap = patching.around",
        "partial(patching.around, 'torch:save')",
        "patching.around(name)",
        "patching.around(*names)",
        "patching.around(f'torch:{name}')",
    ],
)
def test_a_target_that_cannot_be_read_from_the_source_is_refused(source):
    with pytest.raises((AssertionError, pytest.fail.Exception), match="Line 1"):
        patched_names(source)


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch.nn.functional.dropout = ours",
        "from torch import nn; setattr(nn.Module, 'forward', ours)",
        "import torch; base = torch.nn.Module; base.forward = ours",
        "import torch; vars(torch)['save'] = ours",
        "arrow = importlib.import_module('pyarrow'); arrow.memory_map = ours",
        "import os, io\nfor module in (os, io): setattr(module, 'open', ours)",
        "from unittest import mock",
    ],
)
def test_another_way_to_patch_is_noticed(source):
    assert len(other_patches(source)) == 1
