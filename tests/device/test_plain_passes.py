"""A backward pass with no hooks runs in wholeop's own loop, and does what PyTorch's engine does."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import wholeop
from support import DEVICE, assert_parity, sample
from wholeop import _native


@pytest.fixture
def taken(monkeypatch):
    """For each pass that was offered to the loop, whether it took it."""
    answers, take_over = [], _native.take_over_pass

    def spy(*arguments):
        answers.append(take_over(*arguments))
        return answers[-1]

    monkeypatch.setattr(_native, "take_over_pass", spy)
    return answers


def leaf(*shape):
    return sample(*shape).to(DEVICE).requires_grad_()


def tangle(seed):
    """Shared values, several results of one op, unused ones, views, and roots behind roots."""
    makers = [
        lambda a, b: a * b,
        lambda a, b: a - b[0],
        lambda a, b: (a @ b).tanh(),
        lambda a, b: a.t() + b,
        lambda a, b: torch.cat([a.chunk(2)[1], b.chunk(2)[0]]),
        lambda a, b: a.clone().index_put_((torch.tensor([1]),), b[2]),
        lambda a, b: a.sort(0).values * b.detach(),
        lambda a, b: a.double().sin().float() + b.sum(),
    ]

    def function(*values):
        values, chance = list(values), random.Random(seed)
        for _ in range(25):
            values.append(chance.choice(makers)(*chance.choices(values, k=2)).clamp(-3, 3))
        return [values[-1], *chance.choices(values[3:], k=2)]

    return function


@pytest.mark.parametrize("seed", range(8))
def test_gradients_are_eagers(seed, taken):
    assert_parity(tangle(seed), sample(4, 4), sample(4, 4), sample(4, 4), rtol=1e-4, atol=1e-4)
    assert taken == [True]


@pytest.mark.parametrize("seed", range(4))
def test_the_program_is_the_one_that_the_engine_records(seed, taken):
    def program(is_hooked):
        leaves = [leaf(4, 4) for _ in range(3)]
        loss = sum(each.sum() for each in tangle(seed)(*leaves))
        if is_hooked:
            loss.register_hook(lambda _: None)
        loss.backward()
        return wholeop.stablehlo([each.grad for each in leaves if each.grad is not None])

    assert program(False) == program(True)
    assert taken == [True, False]


HOOKS = {
    "tensor": lambda x, y, note: y.register_hook(note),
    "leaf": lambda x, y, note: x.register_hook(note),
    "accumulated": lambda x, y, note: x.register_post_accumulate_grad_hook(note),
    "before a node": lambda x, y, note: y.grad_fn.register_prehook(note),
    "after a node": lambda x, y, note: y.grad_fn.register_hook(lambda *given: note(given)),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_is_called(kind):
    calls, x = [], leaf(3)
    y = x.sin()
    HOOKS[kind](x, y, calls.append)
    y.exp().sum().backward()
    assert len(calls) == 1


def test_a_retained_gradient_is_filled():
    y = leaf(3).sin()
    y.retain_grad()
    (2 * y).sum().backward()
    assert y.grad.tolist() == [2, 2, 2]


def test_python_code_sees_its_own_node():
    names = []

    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            names.append(torch._C._current_autograd_node().name())
            return gradient

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.cos.default:
                names.append(torch._C._current_autograd_node().name())
            return function(*args, **kwargs)

    Noting.apply(leaf(3)).sum().backward()
    loss = leaf(3).sin().sum()
    with Mode():
        loss.backward()
    assert names == ["NotingBackward", "SinBackward0"]


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomalies_name_their_node():
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="SqrtBackward0"):
        (-leaf(3).abs()).sqrt().sum().backward()


def test_the_profiler_shows_each_node():
    with torch.profiler.profile() as profile:
        leaf(3).sin().sum().backward()
    names = {event.name for event in profile.events()}
    assert "autograd::engine::evaluate_function: SinBackward0" in names


def test_inputs_limit_the_pass():
    x, y = leaf(3), leaf(3)
    (x * y).sum().backward(inputs=[x])
    torch.testing.assert_close(x.grad, y.detach())
    assert y.grad is None


def test_a_graph_is_freed_unless_it_is_kept(taken):
    x = leaf(3)
    loss = x.square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    torch.testing.assert_close(x.grad, 4 * x.detach())
    assert taken == [True] * 3


def test_eagers_errors_are_raised(taken):
    y = leaf(3).exp()
    with pytest.raises(RuntimeError, match="Mismatch in shape"):
        y.backward(torch.ones(4, device=DEVICE))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.mul_(2).sum().backward()
    with pytest.raises(RuntimeError, match="does not require grad"):
        y.detach().sum().backward()
    assert taken == [True]


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_second_derivative(taken):
    def function(x):
        (x.sin() * x).sum().backward(create_graph=True)
        slope, x.grad = x.grad, None
        return slope

    assert_parity(function, sample(5))
    assert taken == [True, True]


@pytest.mark.parametrize("order", ["ss", "sd", "ds", "sds"])
def test_sparse_and_dense_gradients_add_up(order, taken):
    def gradient(device):
        table = torch.arange(12.0, device=device).view(4, 3).requires_grad_()
        rows = torch.tensor([1, 3, 1], device=device)
        parts = [F.embedding(rows, table, sparse=kind == "s") for kind in order]
        sum(part.square().sum() for part in parts).backward()
        return table.grad.layout, table.grad.to_dense().tolist()

    assert gradient(DEVICE) == gradient("cpu")
    assert taken == [True]


def test_a_leaf_on_the_host(taken):
    x = sample(6).requires_grad_()
    x.to(DEVICE).sin().sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())
    assert taken == [True]


SAVERS = {
    "on the device": lambda x: x.sin(),
    "on the host": lambda x: x.sin(),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}


@pytest.mark.parametrize("is_in_thread", [False, True])
@pytest.mark.parametrize("kind", SAVERS)
def test_a_hook_that_unpacks_sees_the_node_that_saved(kind, is_in_thread, taken):
    names, x = [], leaf(1, 1, 2, 4) if "host" not in kind else sample(3).requires_grad_()

    def unpack(tensor):
        names.append(torch._C._current_autograd_node().name())
        return tensor

    def forward():
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            return SAVERS[kind](x)

    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(forward).result() if is_in_thread else forward()
    y.to(DEVICE).sum().backward()
    assert names
    assert all("Backward" in name for name in names)
    leaf(3).sin().sum().backward()
    assert taken == [False, True]


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_is_added_during_the_pass_is_called(kind, taken):
    calls, x = [], leaf(3)
    y = x * 2
    z = y.sin()

    def unpack(tensor):
        HOOKS[kind](x, y, calls.append)
        return tensor

    z.grad_fn._raw_saved_self.register_hooks(torch.Tensor.detach, unpack)
    z.sum().backward()
    assert len(calls) == 1
    assert taken == [True]


def test_a_python_function_that_changes_a_view():
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(_, gradient):
            assert torch._C._will_engine_execute_node(earlier)
            return gradient * 2

    x = leaf(3)
    y = x * 1
    earlier = y.grad_fn
    Doubling.apply(y[:2])
    y.sum().backward()
    assert x.grad.tolist() == [2, 2, 1]


def test_a_root_whose_data_was_replaced():
    x = leaf(2, 2)
    y = x @ x
    y.data = y.data.double()
    y.backward(torch.ones_like(y), retain_graph=True)
    torch.testing.assert_close(x.grad, x.detach().sum(1) + x.detach().sum(0)[:, None])
    y.data = y.data[0]
    with pytest.raises(RuntimeError, match="invalid gradient at index 0"):
        y.backward(torch.ones_like(y))


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.half)])
def test_gradients_of_two_dtypes_add_up(dtypes, taken):
    def gradient(device):
        x = torch.arange(3.0, device=device, dtype=torch.bfloat16).requires_grad_()
        x.grad_dtype = None
        sum(
            (x * torch.full((3,), 2, dtype=each, device=device)).sum() for each in dtypes
        ).backward()
        return x.grad.dtype, x.grad.tolist()

    assert gradient(DEVICE) == gradient("cpu")
    assert taken == [True]
