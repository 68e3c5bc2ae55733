"""An op with no lowering runs on the CPU, is counted, and raises in strict mode."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, outputs_and_gradients, sample

pytestmark = pytest.mark.filterwarnings("ignore:wholeop")


def test_it_warns_once_with_the_op_and_the_line():
    x = sample(4).to(DEVICE)
    with pytest.warns(UserWarning, match=r"digamma at .*test_fallback.py:\d+") as caught:
        results = [x.digamma(), x.digamma()]
    assert len(caught) == 1
    assert wholeop.metrics().fallbacks == {"digamma": 2}
    torch.testing.assert_close(results[1].cpu(), x.cpu().digamma())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(F.conv2d(x, x[:, :, :2, :2]), 2),
        lambda x: x.sort(-1),
        lambda x: x[x > 0],
        lambda x: x.clone()[1, :, 2].atan_(),
        lambda x: (x * 1j).conj().exp().real,
    ],
    ids=["convolution", "several_results", "data_dependent", "write_through_a_view", "complex"],
)
def test_it_gives_eagers_values_and_gradients(function):
    inputs = [sample(2, 3, 5, 5)]
    found = outputs_and_gradients(function, inputs, DEVICE)
    assert wholeop.metrics().fallbacks
    torch.testing.assert_close(found, outputs_and_gradients(function, inputs, "cpu"))


def test_strict_mode_raises_and_changes_nothing():
    x = torch.ones(2, device=DEVICE)
    with wholeop.options(strict=True), pytest.raises(RuntimeError, match=r"atan at .*Strict"):
        x.atan_()
    assert x.tolist() == [1, 1]
    assert not wholeop.metrics().fallbacks


def test_strict_mode_reaches_the_backward_thread():
    y = sample(3).to(DEVICE).requires_grad_().lgamma().sum()
    with wholeop.options(strict=True), pytest.raises(RuntimeError, match="Strict"):
        y.backward()
