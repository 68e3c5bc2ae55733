"""Whoever looks between the small ops of a raised idiom sees what eager shows."""

import pytest
import torch
import torch.nn.functional as F
from spellings import QKV, ROW, SPELLINGS, X, gelu, llama_norm, rope, rstd
from torch.utils.checkpoint import checkpoint

import wholeop
from support import DEVICE, assert_parity, outputs_and_gradients, sample


def swiglu(a, b):
    return (inner := F.silu(a)), inner * b


def norm(x, weight):
    return (inner := x * rstd(x)), weight * inner


def attention(q, k, v):
    return (inner := (q @ k.mT).softmax(-1)), inner @ v


def scores(q, k, v):
    return (inner := q @ k.mT), inner.softmax(-1) @ v


IDIOMS = [(swiglu, X, X), (norm, X, ROW), (attention, *QKV), (scores, *QKV)]


def retained(inner, loss):
    inner.retain_grad()
    loss.backward()
    return inner.grad


def hooked(inner, loss):
    seen = []
    inner.register_hook(lambda gradient: seen.append(gradient) or 3 * gradient)
    loss.backward()
    return seen[0]


def node_hooked(inner, loss):
    seen = []
    inner.grad_fn.register_prehook(seen.extend)
    loss.backward()
    return seen[0]


def asked(inner, loss):
    return torch.autograd.grad(loss, inner)[0]


def used(inner, loss):
    (loss + inner.square().sum()).backward()
    return inner.detach()


def read_later(inner, loss):
    wholeop.sync()
    loss.backward()
    wholeop.sync()
    return inner.detach()


@pytest.mark.parametrize("look", [retained, hooked, node_hooked, asked, used, read_later])
@pytest.mark.parametrize("case", IDIOMS, ids=lambda case: case[0].__name__)
def test_an_intermediate_keeps_its_gradient(case, look):
    function, *shapes = case
    inputs = [sample(*shape) for shape in shapes]

    def run(device):
        leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
        inner, output = function(*leaves)
        seen = look(inner, output.sin().sum())
        return [x.cpu() for x in (seen, *(leaf.grad for leaf in leaves)) if x is not None]

    torch.testing.assert_close(run(DEVICE), run("cpu"))


@pytest.mark.parametrize("idiom", SPELLINGS)
def test_second_derivatives(idiom):
    function, *shapes = next(iter(SPELLINGS[idiom].values()))

    def gradient(*inputs):
        return torch.autograd.grad(function(*inputs).sin().sum(), inputs[0], create_graph=True)

    assert_parity(gradient, *(sample(*shape) for shape in shapes), rtol=1e-4, atol=1e-4)


def test_tables_that_learn():
    def function(x, cos, sin):
        return x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin

    assert_parity(function, sample(*X), sample(3, 8), sample(3, 8))
    assert wholeop.metrics().composites["rope"] == 1


def test_function_transforms():
    x = sample(3, 8)
    for transformed in (torch.func.jacrev(gelu), torch.func.jacfwd(gelu), torch.vmap(gelu)):
        torch.testing.assert_close(transformed(x.to(DEVICE)).cpu(), transformed(x))


def test_backward_twice():
    x = sample(*X).to(DEVICE).requires_grad_()
    loss = gelu(x).sum()
    loss.backward(retain_graph=True)
    once = x.grad.cpu()
    loss.backward()
    torch.testing.assert_close(x.grad.cpu(), 2 * once)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_a_sync_before_backward_runs_no_small_op():
    x, weight = (sample(*shape).to(DEVICE).requires_grad_() for shape in (X, ROW))
    loss = F.silu(llama_norm(x, weight)).mul(x).sum()
    wholeop.sync()
    loss.backward()
    wholeop.sync()
    names = {"rms_norm", "swiglu", "rms_norm_backward", "swiglu_backward"}
    assert wholeop.metrics().composites == dict.fromkeys(names, 1)


def block(x, weight, cos, sin):
    return gelu(rope(llama_norm(x, weight), cos, sin))


BLOCK = (X, ROW, (3, 8), (3, 8))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def function(*inputs):
        return checkpoint(block, *inputs, use_reentrant=reentrant)

    assert_parity(function, *(sample(*shape) for shape in BLOCK))
    counts = wholeop.metrics().composites
    assert [counts[f"{name}_backward"] for name in ("gelu", "rope", "rms_norm")] == [1, 1, 1]


@pytest.mark.parametrize("forward", [False, True])
def test_the_option_may_change_between_a_checkpoint_and_its_recomputation(forward):
    def function(*inputs):
        with wholeop.options(raising=forward):
            return checkpoint(block, *inputs, use_reentrant=False)

    with wholeop.options(raising=not forward):
        assert_parity(function, *(sample(*shape) for shape in BLOCK))


@pytest.mark.parametrize("cut", [0, 1])
def test_a_sync_may_free_an_operand_in_one_run_of_a_checkpoint(cut):
    runs = []

    def cut_halfway(x, weight):
        x = x + 1
        x = x * rstd(x)
        if len(runs) % 2 == cut:
            wholeop.sync()
        runs.append(None)
        return (x * weight).sin()

    def function(*inputs):
        return checkpoint(cut_halfway, *inputs, use_reentrant=False)

    assert_parity(function, sample(*X), sample(*ROW))


def test_offloading_with_raising_off_runs_no_composite():
    def function(x):
        with torch.autograd.graph.save_on_cpu():
            return x * rstd(x)

    with wholeop.options(raising=False):
        outputs_and_gradients(function, [sample(*X)], DEVICE)
    assert set(wholeop.metrics().composites) == {"mean"}
