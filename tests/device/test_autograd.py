"""What autograd and torch.func offer beyond one backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

import wholeop
from support import DEVICE, sample


def check(function, *inputs):
    def run(device):
        torch.manual_seed(0)
        with wholeop.options(strict=True):
            results = function(*(x.to(device, copy=True) for x in inputs))
            wholeop.sync()
            return results

    torch.testing.assert_close(run(DEVICE), run("cpu"), check_device=False, equal_nan=True)


def network(x, weight):
    hidden = F.layer_norm(F.gelu(x @ weight), weight.shape[1:])
    return (F.silu(hidden).softmax(-1) * hidden.tanh()).log_softmax(-1)[..., 1].sum()


def inputs():
    return sample(3, 4, dtype=torch.float64), sample(4, 5, dtype=torch.float64)


def test_a_gradient_penalty():
    def function(x, weight):
        x.requires_grad_(), weight.requires_grad_()
        (slope,) = torch.autograd.grad(network(x, weight), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    check(function, *inputs())


def test_attention_has_a_second_derivative_on_the_math_backend():
    def function(x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            y = F.scaled_dot_product_attention(x.requires_grad_(), x, x, is_causal=True)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    check(function, sample(1, 2, 3, 4, dtype=torch.float64))


def test_forward_mode():
    def function(x, weight):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos()).clone()
            dual[1].mul_(weight[:, 0])
            return tuple(forward_ad.unpack_dual(network(dual, weight)))

    check(function, *inputs())


TRANSFORMS = {
    "per_sample_gradients": func.vmap(func.grad(network, 1), (0, None)),
    "hessian": func.hessian(lambda x, weight: (x @ weight).softmax(1)[0, 1]),
    "functionalize": func.functionalize(lambda x, w: (x * 1)[1:].add_(w[:, 0]).T.sum(0)),
    "vectorized": lambda *x: torch.autograd.functional.jacobian(torch.mm, x, vectorize=True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    check(TRANSFORMS[name], *inputs())


def test_an_ensemble_of_modules():
    def function(x):
        models = [nn.Linear(4, 2).to(x.device) for _ in range(3)]
        call = func.vmap(lambda state: func.functional_call(models[0], state, x))
        return call(func.stack_module_state(models)[0])

    check(function, sample(3, 4))


def test_hooks_can_read_change_and_sync():
    def function(x):
        layer = nn.Linear(4, 2).to(x.device)
        seen = []

        def step_in_backward(weight):
            weight.data.sub_(weight.grad)
            weight.grad = None
            wholeop.sync()

        layer.weight.register_post_accumulate_grad_hook(step_in_backward)
        layer.register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,))
        y = layer(x.requires_grad_())
        y.register_hook(lambda grad: seen.append(grad.sum().item()))
        y.register_hook(lambda grad: grad.clamp(max=0.5))
        y.retain_grad()
        y.square().sum().backward()
        return seen, x.grad, y.grad, layer.weight.data

    check(function, sample(3, 4))


def test_saved_tensors_can_wait_on_the_cpu():
    def function(x, weight):
        with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=DEVICE):
            loss = network(x, weight.requires_grad_())
        return torch.autograd.grad(loss, weight)

    check(function, *inputs())


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        positive = x > 0
        context.mark_dirty(x.mul_(2))
        context.mark_non_differentiable(positive)
        context.save_for_backward(positive)
        return x, positive

    @staticmethod
    def backward(context, grad, _):
        # A detour through the host, as with NumPy or SciPy.
        return torch.from_numpy(grad.cpu().numpy() * 2).to(grad.device) * context.saved_tensors[0]


def test_a_custom_function_and_a_graph_across_devices():
    def function(x):
        source = x.cpu().requires_grad_()
        y, positive = DoubleInPlace.apply(source.to(x.device) + 1)
        loss = y.cpu().square().sum()
        loss.backward(retain_graph=True)
        wholeop.sync()
        loss.backward()
        return y, positive, source.grad

    check(function, sample(3, 4))


def test_overwriting_a_saved_tensor_is_caught():
    x = sample(3).to(DEVICE).requires_grad_()
    writes = [lambda y: y[1:].add_(1), torch.Tensor.zero_, lambda y: y.copy_(torch.ones(3))]
    for write in [*writes, lambda y: torch.neg(x, out=y), lambda y: torch._foreach_mul_([y], 2)]:
        y = x.exp()
        with torch.no_grad():
            write(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.filterwarnings("ignore:.*(Anomaly Detection|Error detected)")
def test_anomaly_detection_names_the_op():
    x = torch.zeros(2, device=DEVICE, requires_grad=True)
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="SqrtBackward0"):
        (x.sqrt() * 0).sum().backward()
