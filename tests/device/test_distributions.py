"""torch.distributions checks small arguments on the host, and refuses just what eager refuses."""

import pytest
import torch
from torch import distributions as dist

import wholeop
from support import DEVICE, INF, NAN, assert_parity, sample

VALUES = [0.0, -0.0, 1e-45, -1e-45, 0.1, 0.5, 1.0, 1.0000001, 2.0, 2.5, 3.0, -1.0, INF, -INF, NAN]


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    """Any use of torch.compile turns it off for the whole process."""
    monkeypatch.setattr(dist.Distribution, "_validate_args", True)


def pair(x):
    return torch.stack([x, 1 - x], -1)


def fair(x):
    return torch.full((3,), 1 / 3, device=x.device)


USES = {
    "real": lambda x: dist.Normal(x, 1.0),
    "positive": lambda x: dist.Normal(0.0, x),
    "nonnegative": dist.Poisson,
    "unit_interval": dist.Bernoulli,
    "real_vector": lambda x: dist.Categorical(logits=pair(x)),
    "simplex": lambda x: dist.Categorical(pair(x)),
    "tensor_bounds": lambda x: dist.Uniform(0.0, x),
    "real_sample": lambda x: dist.Normal(fair(x), 1.0).log_prob(x),
    "boolean_sample": lambda x: dist.Bernoulli(fair(x)).log_prob(x),
    "whole_sample": lambda x: dist.Categorical(fair(x)).log_prob(x),
    "simplex_sample": lambda x: dist.Dirichlet(fair(x)).log_prob(x / 2),
    "misshapen_sample": lambda x: dist.Normal(fair(x), 1.0).log_prob(x[:2]),
}
LAYOUTS = {
    "whole": lambda x: x[1].clone(),
    "row": lambda x: x[1],
    "other_row": lambda x: x[0],
    "column": lambda x: x[:, 2],
    "repeated": lambda x: x[1, 2].expand(2, 3),
    "transposed": lambda x: x.T.clone(),
    "negated_lazily": lambda x: torch._neg_view(x[1]),
    "double": lambda x: x[1].double(),
}


def refusal(use, x):
    try:
        use(x)
    except ValueError as error:
        return str(error)[:24]
    return None


@pytest.mark.parametrize("use", USES)
def test_refusals_are_eagers(use):
    found = []
    for value in VALUES:
        host = torch.tensor([[1.0, 0, 1], [1, 1, value], [0, 1, 1]])
        for name, layout in LAYOUTS.items():
            found.append(refusal(USES[use], layout(host)))
            assert refusal(USES[use], layout(host.to(DEVICE))) == found[-1], (value, name)
    assert any(found)
    assert use == "misshapen_sample" or not all(found)


@pytest.mark.parametrize("action", [-1, 0, 2, 3, 2**62])
def test_an_action_must_be_one_of_the_categories(action):
    def refuses(device):
        chances = dist.Categorical(torch.ones(3, device=device))
        return refusal(chances.log_prob, torch.tensor([1, action], device=device)) is not None

    assert refuses(DEVICE) == refuses("cpu") == (action not in (0, 2))


def test_a_check_adds_no_op_and_takes_one_program(programs):
    x = sample(2, 3).to(DEVICE)
    dist.Normal(x * 2, x.exp()).log_prob(x)
    assert wholeop.metrics().executions == 1
    assert "compare" not in "".join(programs)


def test_a_bad_element_of_a_large_argument_is_found():
    scale = torch.ones(100, 100)
    scale[99, 99] = -1
    with pytest.raises(ValueError, match="scale"):
        dist.Normal(0.0, scale.to(DEVICE))


@pytest.mark.parametrize("given", [None, True, False])
def test_a_distribution_keeps_its_choice_to_validate(given):
    def choice(device):
        made = dist.Normal(torch.zeros(2, device=device), 1.0, validate_args=given)
        return made._validate_args, vars(made).get("_validate_args")

    assert choice(DEVICE) == choice("cpu")


def test_constraints_of_a_subclass_hold():
    class Narrow(dist.Normal):
        arg_constraints = {"scale": dist.constraints.interval(0.1, 1)}  # noqa: RUF012

    class Odd(dist.constraints.greater_than):
        __hash__ = None

        def check(self, value):
            return value % 2 == 1

    x = torch.tensor([0.1, 1]).to(DEVICE)
    Narrow(x, x)
    with pytest.raises(ValueError, match="scale"):
        Narrow(x, 2 * x)
    Narrow.arg_constraints = {"scale": dist.constraints.interval(0, 2)}
    Narrow(x, 2 * x)
    Narrow.arg_constraints["scale"].upper_bound = 1
    with pytest.raises(ValueError, match="scale"):
        Narrow(x, 2 * x)
    Narrow.arg_constraints = {"scale": dist.constraints.integer_interval(0, INF)}
    with pytest.raises(ValueError, match="scale"):
        Narrow(x, x * INF)
    Narrow.arg_constraints = {"scale": Odd(0)}
    with pytest.raises(ValueError, match="scale"):
        Narrow(x, x)


def test_gradients_pass_through_checked_arguments():
    def chances(x):
        normal = dist.Normal(x[0], x[1].exp()).log_prob(x[2])
        return normal, dist.Categorical(logits=x).log_prob(x.argmax(-1))

    assert_parity(chances, sample(3, 4))


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_dynamo_traces_a_distribution_whole(device):
    def chance(x):
        return dist.Normal(x, x.exp(), validate_args=False).log_prob(2 * x)

    x = sample(4)
    traced = torch.compile(chance, backend="eager", fullgraph=True)
    torch.testing.assert_close(traced(x.to(device)).cpu(), chance(x))
