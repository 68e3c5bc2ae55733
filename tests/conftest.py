import atexit
import importlib
import os
import shutil
import signal
import tempfile

os.environ["JAX_PLATFORMS"] = "cpu"
# Threads that spin while they wait would take the cores of the other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# The tests set the options that they need.
for variable in list(os.environ):
    if variable.startswith(("XLA_COMPOSITE_", "WHOLEOP_", "PJRT_DEVICE")):
        del os.environ[variable]
# Even on a machine with an accelerator. "simulated" and "h100" are the stand-ins in gpu/.
os.environ["PJRT_DEVICE"] = "CPU"
if platform := os.environ.get("TESTS_PLATFORM"):
    os.environ["WHOLEOP_PLATFORM"] = "cuda" if platform in ("simulated", "h100") else platform
# The cache on disk is on, as it is for users. It starts empty, and all workers share it.
if "TESTS_CACHE_DIR" not in os.environ:
    os.environ["TESTS_CACHE_DIR"] = tempfile.mkdtemp(prefix="wholeop-tests-")
    atexit.register(shutil.rmtree, os.environ["TESTS_CACHE_DIR"], ignore_errors=True)
os.environ["WHOLEOP_CACHE_DIR"] = os.environ["TESTS_CACHE_DIR"]
# A process that was started in the background ignores Ctrl-C, and so do its children.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
import torch  # noqa: E402

import wholeop  # noqa: E402
from support import interpreting, legalize, rotating  # noqa: E402
from wholeop import _native, engine  # noqa: E402
from wholeop.engine import cache  # noqa: E402

if platform in ("simulated", "h100"):
    importlib.import_module(f"gpu.{platform}").install()


# These are about what is lowered, which by default would never run.
COMPILED_FOLDERS = {"kernels", "models", "ops", "passes"}


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "both_ways" in marks and "compiled" not in marks and not platform:
        metafunc.fixturenames.append("way")
        metafunc.parametrize("way", ["compiled", "interpreted"])


def pytest_collection_modifyitems(config, items):
    """A test that is asked for by its name or its file always runs."""
    if config.args_source == pytest.Config.ArgsSource.ARGS or config.option.keyword:
        return
    long = [item for item in items if item.get_closest_marker("in_turns")]
    left_out = set(long) - set(rotating(long, "in_turns"))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook and no fixture, so that it also holds for the fixtures of a whole module."""
    # Otherwise what a test is warned of would depend on the tests before it.
    _native.forget_variants()
    is_marked = item.get_closest_marker("compiled") is not None
    way = item.callspec.params.get("way") if hasattr(item, "callspec") else None
    if way == "interpreted" or item.get_closest_marker("interpreted"):
        with interpreting("always"):
            return (yield)
    if not (is_marked or way or platform or item.path.parent.name in COMPILED_FOLDERS):
        return (yield)
    with pytest.MonkeyPatch.context() as patch, interpreting("never"):
        patch.setenv("WHOLEOP_INTERPRET", "0")
        if is_marked:
            patch.setenv("WHOLEOP_CACHE", "0")
            patch.setattr(cache, "current", None)
        return (yield)


@pytest.fixture(autouse=True)
def programs():
    """The text of each program that the test makes, all of which upstream StableHLO accepts."""
    torch.manual_seed(0)
    wholeop.reset_metrics()
    texts = []
    engine.observers.append(texts.append)
    yield texts
    engine.observers.pop()
    for text in texts:
        legalize(text)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fresh_dynamo():
    yield
    torch._dynamo.reset_code_caches()
