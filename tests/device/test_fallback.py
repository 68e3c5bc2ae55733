"""An op with no lowering runs on the CPU, is counted, and raises in strict mode."""

import pytest
import torch

import wholeop
from host_only import QuarticIntegral, cube, cube_, positives, ranked
from support import DEVICE, outputs_and_gradients, sample

pytestmark = pytest.mark.filterwarnings("ignore:wholeop")


class Cube(torch.autograd.Function):
    """A bare call of torch.ops prints warnings; one inside `apply` hands them to Python."""

    @staticmethod
    def forward(_, x):
        return cube(x)


def test_it_warns_once_with_the_op_and_the_line():
    x = sample(4).to(DEVICE)
    with pytest.warns(UserWarning, match=r"cube at .*test_fallback.py:\d+") as caught:
        results = [Cube.apply(x), Cube.apply(x)]
    assert len(caught) == 1
    assert wholeop.metrics().fallbacks == {"host_only::cube": 2}
    torch.testing.assert_close(results[1].cpu(), x.cpu() ** 3)


def cubed_through_a_view(x):
    y = x.detach().clone()
    cube_(y[1, :, 2])
    return x * y


@pytest.mark.parametrize(
    "function",
    [
        QuarticIntegral.apply,
        lambda x: ranked(x.detach()),
        lambda x: positives(x.detach()),
        cubed_through_a_view,
        lambda x: torch.view_as_real(cube(torch.complex(x, x + 1).detach().conj())),
    ],
    ids=["backward", "several_results", "data_dependent", "write_through_a_view", "complex"],
)
def test_it_gives_eagers_values_and_gradients(function):
    inputs = [sample(2, 3, 5, 5)]
    found = outputs_and_gradients(function, inputs, DEVICE)
    assert wholeop.metrics().fallbacks
    torch.testing.assert_close(found, outputs_and_gradients(function, inputs, "cpu"))


def test_strict_mode_raises_and_changes_nothing():
    x = torch.full((2,), 2.0, device=DEVICE)
    with wholeop.options(strict=True), pytest.raises(RuntimeError, match=r"cube_ at .*Strict"):
        cube_(x)
    assert x.tolist() == [2, 2]
    assert not wholeop.metrics().fallbacks


def test_strict_mode_reaches_the_backward_thread():
    y = QuarticIntegral.apply(sample(3).to(DEVICE).requires_grad_()).sum()
    with wholeop.options(strict=True), pytest.raises(RuntimeError, match="Strict"):
        y.backward()
