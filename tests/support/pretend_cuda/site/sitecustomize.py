"""Installs the pretend device as soon as torch has been imported, before any other library can ask about it."""

import importlib.machinery
import importlib.util
import runpy
import sys
from pathlib import Path

_HERE = Path(__file__).parent


class _AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            _install()

        spec.loader.exec_module = execute_and_install
        return spec


def _install():
    """Loads the package by its path, so that nothing else of the checkout need be importable."""
    spec = importlib.util.spec_from_file_location("pretend_cuda", _HERE.parent / "__init__.py")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("pretend_cuda.installation").install()


def _run_the_next_sitecustomize():
    others = [entry for entry in sys.path if entry != str(_HERE)]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
        runpy.run_path(spec.origin)


if "torch" not in sys.modules:  # a fork of the warm process has the device already
    sys.meta_path.insert(0, _AfterTorch())
_run_the_next_sitecustomize()
