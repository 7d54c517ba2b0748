"""What a patch does, and what it says when its target has moved."""

import sys
from importlib.metadata import version

import pytest

from ckptlaunch.common import patching
from ckptlaunch.common.tested import TESTED

LIBRARY = """
def greet(name):
    return f"hello {name}"

def greet_twice(name):
    return f"hello hello {name}"

class Base:
    def inherited(self):
        return "base"

class Model(Base):
    @classmethod
    def load(cls, name):
        return cls, name

    @staticmethod
    def double(number):
        return 2 * number
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "little_library.py").write_text(LIBRARY)
    (tmp_path / "broken_library.py").write_text("import a_dependency_that_is_missing")
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("little_library")
    del sys.modules["little_library"]


def test_a_later_patch_goes_around_an_earlier_one_until_its_block_ends(library):
    patching.around("little_library:greet")(lambda greet, name: f"[{greet(name)}]")
    with patching.around("little_library:greet")(lambda greet, name: f"({greet(name)})"):
        assert library.greet("you") == "([hello you])"
    assert library.greet("you") == "[hello you]"


def test_a_method_keeps_its_kind(library):
    class Child(library.Model):
        pass

    with (
        patching.around("little_library:Model.load")(lambda load, cls, name: load(cls, name.upper())),
        patching.replace("little_library:Model.double", by=lambda number: 3 * number),
    ):
        assert Child.load("a") == (Child, "A")
        assert Child().double(2) == 6
    assert Child.load("a") == (Child, "a")
    assert Child().double(2) == 4


def test_an_inherited_method_is_patched_for_the_named_class_alone(library):
    with patching.replace("little_library:Model.inherited", by=lambda self: "patched"):
        assert library.Model().inherited() == "patched"
        assert library.Base().inherited() == "base"
    assert "inherited" not in vars(library.Model)


def test_a_pattern_patches_every_name_that_it_matches(library):
    patching.replace(r"little_library:greet\w*", by=str.upper)
    assert library.greet("a") == library.greet_twice("a") == "A"


@pytest.mark.parametrize(
    "moved",
    [
        "little_library:gone",
        "little_library:Gone.load",
        "little_library:Model.gone",
        "little_library.gone:greet",
        r"little_library:gone_\w+",
    ],
)
def test_nothing_is_patched_when_one_name_has_moved(library, moved):
    with pytest.raises(patching.MissingNameError):
        patching.replace("little_library:greet", moved, by=str.upper)
    assert library.greet("you") == "hello you"


def test_a_missing_dependency_is_not_taken_for_a_moved_name(library):
    with pytest.raises(ModuleNotFoundError, match="a_dependency_that_is_missing"):
        patching.look_up("broken_library:greet")


def test_the_message_names_the_library_its_release_the_name_and_the_fix():
    with pytest.raises(patching.MissingNameError) as raised:
        patching.look_up("accelerate:Accelerator.gone")
    assert str(raised.value) == (
        f"accelerate {version('accelerate')} has no accelerate.Accelerator.gone, which ckptlaunch needs. "
        f"Upgrade ckptlaunch, or run `pip install accelerate=={TESTED['accelerate']}`."
    )
