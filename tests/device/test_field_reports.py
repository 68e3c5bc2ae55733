"""Faults that other compilers had, with kernels, with decompositions and with small ops alone."""

import pytest
import torch
from field_reports import REPORTS

import wholeop
from support import DEVICE, interpreting

MODES = {
    "interpreted": {},
    "kernels": {},
    "no_kernels": {"kernels": False},
    "no_composites": {"composites": False},
}


def run(name, device):
    torch.manual_seed(0)
    results = REPORTS[name](device)
    wholeop.sync()
    return [x.detach().cpu() for x in results]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", REPORTS)
def test_gives_what_eager_gives(name, mode):
    when = "until earned" if mode == "interpreted" else "never"
    with interpreting(when), wholeop.options(strict=True, **MODES[mode]):
        found = run(name, DEVICE)
    torch.testing.assert_close(found, run(name, "cpu"), equal_nan=True)


@pytest.mark.compiled
def test_a_rate_that_equals_another_scalar_needs_no_compile():
    run("a_rate_may_equal_another_scalar", DEVICE)
    assert wholeop.metrics().compiles <= 2
