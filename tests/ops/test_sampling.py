"""Samplers have eager's distributions, refuse what eager refuses, and follow the generator."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, INF, NAN

COUNT = 40_000
# Two samples of one distribution have distribution functions further apart once in 10^6 times.
DISTANCE = 2.7 * (2 / COUNT) ** 0.5


@pytest.fixture(autouse=True)
def _strict():
    with wholeop.options(strict=True):
        yield


def columns(device, *values):
    return torch.tensor(values, dtype=torch.float32, device=device).expand(COUNT, -1)


def filled(method, *arguments, dtype=torch.float32):
    return lambda d: getattr(torch.empty(COUNT, dtype=dtype, device=d), method)(*arguments)


SAMPLERS = {
    "exponential": filled("exponential_", 2.5),
    "geometric": filled("geometric_", 0.2, dtype=torch.int64),
    "cauchy": filled("cauchy_", 1, 3, dtype=torch.float64),
    "log_normal": filled("log_normal_", 0.5, 1.5),
    "small_integers": filled("random_", -3, 4, dtype=torch.int8),
    "any_byte": filled("random_", dtype=torch.uint8),
    "any_bool": filled("random_", dtype=torch.bool),
    "any_half": filled("random_", dtype=torch.bfloat16),
    "any_long": filled("random_", -(2**63), None, dtype=torch.int64),
    "wide_integers": lambda d: torch.randint(-(2**62), 2**62, (COUNT,), device=d),
    "complex_normal": lambda d: torch.view_as_real(filled("normal_", 1, 2, dtype=torch.cfloat)(d)),
    "complex_uniform": lambda d: torch.view_as_real(filled("uniform_", dtype=torch.cdouble)(d)),
    "bernoulli": lambda d: columns(d, 0, 0.1, 0.8, 1).bernoulli(),
    "normal": lambda d: torch.normal(columns(d, -1, 5), columns(d, 3, 0.1)),
    "multinomial": lambda d: columns(d, 1, 0, 5, 2, 0).multinomial(2, replacement=True),
    "multinomial_once_each": lambda d: columns(d, 1, 0, 5, 2, 0.5).multinomial(3),
    "poisson": lambda d: torch.poisson(columns(d, 0, 0.3, 9.9, 10, 55, 1e6)),
    "binomial": lambda d: torch.binomial(
        columns(d, 1, 19, 20, 30, 1000, 1e6), columns(d, 0.3, 0.5, 0.5, 0.9, 0.97, 0.01)
    ),
    "gamma": lambda d: torch._standard_gamma(columns(d, 0, 0.02, 0.5, 1, 4, 300)),
    "dirichlet": lambda d: torch._sample_dirichlet(columns(d, 0.1, 2, 5)),
    "rrelu": lambda d: F.rrelu(columns(d, -2, 3).contiguous(), 0.1, 0.6, training=True),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution(name):
    found, expected = SAMPLERS[name](DEVICE).cpu(), SAMPLERS[name]("cpu")
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    a, b = (x.double().view(COUNT, -1).T.contiguous().sort().values for x in (found, expected))
    marks = torch.cat([a, b], 1)
    below = [torch.searchsorted(x, marks, right=True) for x in (a, b)]
    assert (below[0] - below[1]).abs().max() / COUNT < DISTANCE
    assert not a.isnan().any()


def test_numbers_are_fresh_without_a_new_program_and_follow_the_seed(programs):
    def draw():
        rates = torch.full((64,), 20.0, device=DEVICE)
        drawn = [torch.randperm(64, device=DEVICE), rates.multinomial(64), torch.poisson(rates)]
        return torch.stack([*drawn, torch.randint_like(rates, 99)]).cpu()

    torch.manual_seed(5)
    first = draw()
    compiled = len(programs)
    assert (draw() != first).any(1).all()
    torch.manual_seed(5)
    assert torch.equal(draw(), first)
    assert len(programs) == compiled


def test_every_permutation_is_as_likely():
    firsts = torch.randperm(3 * COUNT, device=DEVICE).cpu().view(COUNT, 3).argsort(1)
    counts = firsts.unique(dim=0, return_counts=True)[1]
    assert (counts / COUNT).tolist() == pytest.approx([1 / 6] * 6, abs=0.01)


def test_wide_integers_use_their_low_bits():
    odd = torch.randint(2**62, (COUNT,), device=DEVICE).cpu() & 1
    assert odd.float().mean().item() == pytest.approx(0.5, abs=0.015)


@pytest.mark.filterwarnings("ignore:.*out of bounds")
def test_rounding_keeps_integers_in_their_range():
    drawn = torch.empty(COUNT, dtype=torch.bfloat16, device=DEVICE).random_(1001, 1024).cpu()
    assert drawn.unique().tolist() == [1004, 1008, 1012, 1016, 1020]


def test_a_category_without_weight_is_never_drawn():
    weights = torch.rand(5000) ** 8 * (torch.arange(5000) % 3 == 1)
    assert (weights.to(DEVICE).multinomial(COUNT, replacement=True).cpu() % 3 == 1).all()


def test_rrelu_differentiates_the_slopes_that_it_drew():
    x = torch.full((64,), -1.0, device=DEVICE, requires_grad=True)
    y = F.rrelu(x * 1, training=True, inplace=True)
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), -y.detach().cpu())


def test_loops_end_on_parameters_that_are_not_finite():
    x = torch.tensor([NAN, INF, 1e30, -INF, -5], device=DEVICE)
    assert torch._standard_gamma(x)[2].item() == pytest.approx(1e30)
    assert torch.poisson(x[1:3])[1].item() == pytest.approx(1e30)
    assert torch.binomial(x, x.new_full((5,), 0.5))[2].item() == pytest.approx(5e29)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.exponential_(-1),
        lambda x: x.geometric_(1.5),
        lambda x: x.random_(3, 3),
        lambda x: x.byte().random_(300),
        lambda x: (x * 2).bernoulli(),
        lambda x: torch.normal(x, -x),
        lambda x: torch.poisson(-x),
        lambda x: (-x).multinomial(1),
        lambda x: (x * 0).multinomial(2, replacement=True),
        lambda x: (x * NAN).multinomial(2),
        lambda x: x.multinomial(4),
    ],
)
@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_bad_parameters_raise(call, device):
    with pytest.raises(RuntimeError) as raised:
        call(torch.ones(3, device=device)).cpu()
    assert not isinstance(raised.value, NotImplementedError)
