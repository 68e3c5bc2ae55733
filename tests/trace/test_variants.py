"""Programs whose shapes or scalars keep changing, where each is compiled: what the user is told."""

import inspect
import warnings

import pytest
import torch
from torch import nn

import wholeop
from support import DEVICE, sample

pytestmark = pytest.mark.compiled


@pytest.fixture(autouse=True)
def _nothing_pending():
    wholeop.sync()  # What earlier tests left pending would join the first program.


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def test_a_changing_shape_is_named_once():
    layer = nn.Linear(3, 2).to(DEVICE)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def train():
        for rows in range(101, 125):
            y, recorded = layer(sample(rows, 3).to(DEVICE)), this_line()
            _, ran = y.tanh().sinh().sum().item(), this_line()
            y.cosh().sum().backward()
            optimizer.step()
        return recorded, ran

    with pytest.warns(wholeop.RecompileWarning) as caught:
        recorded, ran = train()
    (warning,) = caught
    assert f"{warning.filename}:{warning.lineno}" == ran
    cause = f"`addmm` at {recorded} has `mat1` of shape [107, 3] and then [108, 3]"
    assert cause in str(warning.message)
    assert "pad inputs" in str(warning.message)


def test_a_shape_that_only_a_slice_reads_is_named():
    def run():
        for size in range(11, 20):
            torch.ones(size).to(DEVICE)[-2:].cosh().atan().cpu()

    cause = r"A slice or other view has `base` of shape \[17\] and then \[18\]\. .*pad inputs"
    with pytest.warns(wholeop.RecompileWarning, match=cause):
        run()


def test_a_shape_that_only_a_slice_writes_is_named():
    def run():
        for size in range(11, 20):
            x = torch.ones(size).to(DEVICE)
            x[-2:] = torch.ones(2).to(DEVICE).sinh().atan()
            x.cpu()

    cause = r"A write to a slice or other view has `base` of shape \[17\] and then \[18\]"
    with pytest.warns(wholeop.RecompileWarning, match=cause):
        run()


def test_a_changing_attribute_is_named_once():
    x = sample(5)

    def run():
        for slope in range(1, 20):
            found = nn.functional.leaky_relu(x.to(DEVICE), slope / 8).sinh().cpu()
            torch.testing.assert_close(found, nn.functional.leaky_relu(x, slope / 8).sinh())

    cause = (
        r"`leaky_relu` at .*test_variants.py:\d+ has `negative_slope` = 0.875 and then 1\. .*fixed"
    )
    with pytest.warns(wholeop.RecompileWarning, match=cause) as caught:
        run()
    assert len(caught) == 1


def test_scalars_that_begin_to_change_one_by_one_are_named():
    x = torch.ones(2).to(DEVICE)

    def run():
        for step in range(10):
            y = x.sinh()
            for place in range(10):
                y = y + (3 if place < step else 2)
            y.cpu()

    with pytest.warns(wholeop.RecompileWarning, match="`add` has the scalar 2 and then 3"):
        run()


def test_a_few_shapes_and_a_schedule_warn_of_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(40):
            (sample(step % 4 + 1).to(DEVICE).cosh().sinh() * step).cpu()


def test_a_warning_that_is_raised_loses_nothing():
    def run():
        for size in range(1, 20):
            results.append(torch.zeros(size).to(DEVICE).cosh().cosh().acosh())
            wholeop.sync()

    results = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(wholeop.RecompileWarning):
            run()
        torch.testing.assert_close(results[-1].cpu(), torch.ones(8))


def test_the_line_is_the_users_and_not_a_librarys(tmp_path):
    library = {"__file__": str(tmp_path / "dist-packages/library.py")}
    for file in (library["__file__"], "<string>"):
        exec(compile("def read(x): return x.cosh().tanh().tolist()", file, "exec"), library)
        assert library["read"].__code__.co_filename == file
        wholeop._native.forget_variants()
        with pytest.warns(wholeop.RecompileWarning) as caught:
            exec(
                compile("[read(x) for x in xs]", f"train_{len(file)}.py", "exec"),
                {
                    "read": library["read"],
                    "xs": [sample(len(file), n).to(DEVICE) for n in range(2, 11)],
                },
            )
        assert caught[0].filename == f"train_{len(file)}.py"
