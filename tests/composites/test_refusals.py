"""What a composite cannot hold gets an error that says what to change, and costs no state."""

import pytest
import torch
from torch import nn

import wholeop
from support import DEVICE


def nested(depth):
    return [nested(depth - 1)] if depth else []


CYCLE = []
CYCLE += [CYCLE, CYCLE]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, other: x * other, "captures a tensor.*Pass that tensor as an argument"),
        (lambda x, other: other, "captures a tensor"),
        (lambda x, other: other.copy_(x), "captures a tensor"),
        (lambda x, other: x * torch.ones((), requires_grad=True), "captures a tensor.*on the CPU"),
        (lambda x, other: x.add_(1), "mutates its input 'x'. Return a new tensor"),
        (lambda x, other: x[1:].zero_(), "mutates its input 'x'"),
        (lambda x, other: x.unsqueeze_(0), "mutates its input 'x'"),
        (lambda x, other: x.requires_grad_(), "mutates its input 'x'"),
        (lambda x, other: x * x.sum().item(), r"reads the values.*\.item\(\).*Read them outside"),
        (lambda x, other: x if x.sum() > 0 else -x, "reads the values"),
        (lambda x, other: x[x > 0], "reads the values"),
        (lambda x, other: wholeop.sync(), "reads the values"),
        (lambda x, other: torch.linalg.eigvals(x.diag()), "falls back to the CPU.*Move that call"),
        (lambda x, other: x.bernoulli(0.5, generator=torch.Generator(DEVICE)), "torch.Generator"),
    ],
)
def test_a_body_that_is_no_pure_function(body, message):
    x, other = torch.ones(3, device=DEVICE) * 2, torch.ones(3, device=DEVICE) * 3
    function = wholeop.composite("acme.impure")(lambda x: body(x, other))
    with pytest.raises(RuntimeError, match=f"'acme.impure'.*{message}"):
        function(x)
    wholeop.sync()
    assert (x.tolist(), other.tolist()) == ([2, 2, 2], [3, 3, 3])


@pytest.mark.parametrize(
    "change",
    [lambda c: c.update(k=c["k"] * 2), lambda c: c["all"].append(c["k"]), lambda c: c["all"].pop()],
)
def test_a_container_of_tensors_that_is_changed(change):
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="mutates its input 'cache'"):
        wholeop.composite("acme.cached")(lambda cache: change(cache))({"k": x, "all": [x]})


def test_a_module_that_updates_its_buffers():
    model = wholeop.mark(nn.BatchNorm1d(3), {nn.BatchNorm1d: "acme.norm"}).to(DEVICE)
    with pytest.raises(RuntimeError, match="mutates its input 'running_mean'"):
        model(torch.ones(4, 3, device=DEVICE))
    assert isinstance(model.weight, nn.Parameter)
    assert model.running_mean.tolist() == [0, 0, 0]
    assert model.eval()(torch.zeros(1, 3, device=DEVICE)).tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "it is a object"),
        (len, "it is a builtin_function"),
        ([1, {2}], "it holds a set"),
        ({1: 2}, "has the key 1"),
        (1j, "it is a complex"),
        (2**63, "more than 64 bits"),
        ("\ud800", "not valid Unicode"),
        (torch.qint8, "it is torch.qint8"),
        (nested(40), "nested more than 32 deep"),
        (CYCLE, "nested more than 32 deep"),
        (list(range(200_000)), "more than 100000 values"),
    ],
    ids=range(11),
)
def test_an_attribute_that_cannot_be_encoded(value, message):
    function = wholeop.composite("acme.attribute")(lambda x, option: x)
    with pytest.raises(TypeError, match=f"argument 'option'.*{message}.*Pass tensors, or bool"):
        function(torch.ones(1, device=DEVICE), value)


def test_tensors_on_two_devices():
    with pytest.raises(RuntimeError, match=r"'b' is on cpu. Move it"):
        wholeop.composite("acme.add")(lambda a, b: a + b)(
            torch.ones(2, device=DEVICE), torch.ones(2)
        )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["block"], ValueError, "has no namespace.*'acme.block'"),
        (["composite.block"], ValueError, "kept for built-in"),
        (['acme.a"b'], ValueError, "letters, digits and underscores"),
        (["acme."], ValueError, "letters, digits and underscores"),
        (["acme." + "a" * 200], ValueError, "at most 180"),
        ([len], TypeError, "Write the decorator with its name"),
        (["acme.block", 0], ValueError, "version must be from 1"),
        (["acme.block", "1"], TypeError, "version must be an integer"),
    ],
)
def test_bad_names_and_versions(arguments, error, message):
    with pytest.raises(error, match=message):
        wholeop.composite(*arguments)


def test_bad_targets():
    model = nn.Sequential(nn.ReLU())
    with pytest.raises(TypeError, match=r"use wholeop\.mark"):
        wholeop.composite("acme.block")(model)
    with pytest.raises(ValueError, match="no module of the class Linear"):
        wholeop.mark(model, {nn.ReLU: "acme.relu", nn.Linear: "acme.linear"})
    assert "forward" not in vars(model[0])
    with pytest.raises(TypeError, match="must be a Module class"):
        wholeop.mark(model, {"ReLU": "acme.relu"})
