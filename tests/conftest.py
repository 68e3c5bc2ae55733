import os
import signal

os.environ["JAX_PLATFORMS"] = "cpu"
# The tests set the options that they need.
for variable in list(os.environ):
    if variable.startswith(("XLA_COMPOSITE_", "WHOLEOP_", "PJRT_DEVICE")):
        del os.environ[variable]
# Otherwise what a test compiles would depend on the tests, and the runs, before it.
os.environ.update(WHOLEOP_CACHE="0", WHOLEOP_INTERPRET="0")
# A process that was started in the background ignores Ctrl-C, and so do its children.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
import torch  # noqa: E402

import wholeop  # noqa: E402
from support import legalize  # noqa: E402
from wholeop import engine  # noqa: E402


@pytest.fixture(autouse=True)
def programs():
    """The text of each program that the test compiles, all of which upstream StableHLO accepts."""
    torch.manual_seed(0)
    wholeop.reset_metrics()
    texts = []
    engine.observers.append(texts.append)
    yield texts
    engine.observers.pop()
    for text in texts:
        legalize(text)


@pytest.fixture
def fresh_dynamo():
    yield
    torch._dynamo.reset_code_caches()
