import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="fork no process from the warm one")


@pytest.fixture(scope="session", autouse=True)
def warm_process(request):
    """Python processes are forked from one that has imported the libraries. See `tests.support.warm`."""
    from tests.support.warm.interception import starting_python_with
    from tests.support.warm.warm_process import WarmProcess

    with contextlib.closing(WarmProcess()) as process:
        if request.config.getoption("--cold"):
            yield process
        else:
            with starting_python_with(process.start):
                yield process


@pytest.fixture(autouse=True)
def _cold_if_marked(request):
    from tests.support.warm.interception import starting_python_with

    if request.node.get_closest_marker("cold"):
        with starting_python_with(lambda command: None):
            yield
    else:
        yield


@pytest.fixture(scope="session")
def third_party_files():
    """Real model configs and launcher configs, which are not ours to check in."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the third-party files are not beside this checkout")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _own_trace_cache(tmp_path_factory):
    os.environ["CKPTLAUNCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a tiny random Llama in `model` and a few lines of text in `data`."""
    from tests.support.tiny_model import make_tiny_model

    return make_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def habits_variables(tiny):
    """Lets a launched script import `tests.support.habits`, and find the tiny model."""
    root = str(Path(__file__).parents[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TINY_MODEL", str(tiny / "model"))
        patch.setenv("PYTHONPATH", root, prepend=os.pathsep)
        yield
