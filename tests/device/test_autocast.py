"""torch.autocast gives what it gives on the CPU, and GradScaler works with it."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import wholeop
from support import DEVICE, INF, sample

HALF_TYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def strict():
    with wholeop.options(strict=True):
        yield


def ops_with_kernel(key):
    names = torch._C._dispatch_get_all_op_names()
    return sorted(n for n in names if torch._C._dispatch_has_kernel_for_dispatch_key(n, key))


def test_the_same_ops_are_cast():
    # The CPU casts an LSTM further down, in an op that only it uses.
    expected = sorted([*ops_with_kernel("AutocastCPU"), "aten::lstm.input"])
    assert ops_with_kernel("AutocastPrivateUse1") == expected


@pytest.mark.parametrize(("projection", "dtype"), [(0, torch.bfloat16), (2, torch.float32)])
def test_an_lstm_keeps_its_cell_in_the_dtype_of_the_cpu(projection, dtype):
    with torch.autocast(DEVICE):
        output, (_, cell) = nn.LSTM(3, 4, proj_size=projection).to(DEVICE)(sample(2, 3).to(DEVICE))
    assert (output.dtype, cell.dtype) == (torch.bfloat16, dtype)


class Arrival(Exception):
    pass


class StopAt(TorchDispatchMode):
    """Stops an op once autocast is done with it, and tells the dtypes of its tensors."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op is self.op:
            leaves = tree_leaves((arguments, keywords))
            raise Arrival([x.dtype for x in leaves if torch.is_tensor(x)])
        return op(*arguments, **keywords)


def dtypes_after_autocast(op, device, dtypes):
    made = []

    def dummy(kind):
        if kind in ("Tensor", "Optional[Tensor]"):
            made.append(torch.empty(1, dtype=dtypes[len(made) % len(dtypes)], device=device))
            return made[-1]
        if kind.startswith("List["):
            return [dummy(kind[5:-1]), dummy(kind[5:-1])]
        return {"int": 1, "float": 1.0, "number": 1, "bool": False, "str": ""}.get(kind)

    # In inference mode, ops reach a dispatch mode before they are decomposed.
    with torch.inference_mode(), torch.autocast(device, dtypes[0]):
        required = [a for a in op._schema.arguments if not a.has_default_value()]
        arguments = {a.name: dummy(str(a.type)) for a in required}
        with pytest.raises(Arrival) as arrival, StopAt(op):
            op(**arguments)
    return arrival.value.args[0]


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float16, torch.float64, torch.int64)]
)
def test_each_op_is_cast_as_on_the_cpu(dtypes):
    for name in ops_with_kernel("AutocastCPU"):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        found, expected = (dtypes_after_autocast(op, d, dtypes) for d in (DEVICE, "cpu"))
        assert found == expected, name


def test_the_default_is_bfloat16_on_every_thread():
    def product():
        with torch.autocast(DEVICE):
            return torch.ones(2, 2, device=DEVICE) @ torch.ones(2, 2, device=DEVICE)

    with ThreadPoolExecutor(1) as pool:
        assert product().dtype == pool.submit(product).result().dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:.*has no effect on tensors on the device")
def test_regions_nest_and_keep_to_their_device():
    host = sample(2, 2)
    x = host.to(DEVICE)
    with torch.autocast(DEVICE):
        with torch.autocast(DEVICE, enabled=False):
            assert (x @ x).dtype == torch.float32
            with torch.autocast(DEVICE, torch.float16):
                assert (x @ x).dtype == torch.float16
        assert ((x @ x).dtype, (host @ host).dtype) == (torch.bfloat16, torch.float32)
        assert torch.mm(x, x, out=torch.empty_like(x)).dtype == torch.float32
    with torch.autocast("cpu"):
        assert (x @ x[:, :1]).dtype == torch.float32


@pytest.mark.parametrize(("cache_enabled", "casts"), [(True, 1), (False, 2)])
def test_a_weight_is_cast_once_in_a_region(cache_enabled, casts):
    weight = sample(5, 5).to(DEVICE).requires_grad_()
    x = sample(2, 5).bfloat16().to(DEVICE)
    for _ in range(2):
        with torch.autocast(DEVICE, cache_enabled=cache_enabled):
            y = x @ weight @ weight
        # The emitted module has equal casts merged.
        text = wholeop.stablehlo(y, stage="final")
        assert text.count("(tensor<5x5xf32>) -> tensor<5x5xbf16>") == casts
        wholeop.sync()


def assert_near(found, expected, dtype):
    """The error of a chain of ops in a half type follows its largest value."""
    for x, y in zip(found, expected, strict=True):
        error = 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(x.cpu(), y, rtol=error, atol=error * y.abs().max().item())


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_transformer_layer_has_the_dtypes_and_gradients_of_the_cpu(dtype):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    x, labels = sample(3, 5, 8), torch.randint(8, (15,))

    def run(device):
        model = copy.deepcopy(layer).to(device)
        seen = []
        for module in (model.linear1, model.linear2, model.norm1, model.norm2):
            module.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
        with torch.autocast(device, dtype):
            loss = F.cross_entropy(model(x.to(device)).flatten(0, 1), labels.to(device))
        loss.backward()
        wholeop.sync()
        return [t.detach() for t in (loss, *seen, *(p.grad for p in model.parameters()))]

    assert_near(run(DEVICE), run("cpu"), dtype)


@pytest.mark.parametrize("cast_inputs", [None, torch.float32])
def test_custom_functions_see_the_forward_region_in_backward(cast_inputs):
    def run(device):
        seen = []

        class Square(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type=device, cast_inputs=cast_inputs)
            def forward(context, x):
                context.save_for_backward(x)
                seen.append(x.dtype)
                return x @ x

            @staticmethod
            @torch.amp.custom_bwd(device_type=device)
            def backward(context, grad):
                (x,) = context.saved_tensors
                seen.append((x.float() @ x.float()).dtype)
                return grad @ x.T + x.T @ grad

        x = torch.arange(4.0, device=device).view(2, 2).requires_grad_()
        with torch.autocast(device, torch.float16):
            y = Square.apply(x.half())
        y.sum().backward()
        return seen, y.dtype, x.grad.tolist()

    assert run(DEVICE) == run("cpu")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_in_the_same_dtype(use_reentrant):
    block = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Tanh(), nn.Linear(6, 4)).to(DEVICE)
    x = sample(3, 4).to(DEVICE).requires_grad_()

    def gradients(call):
        torch.manual_seed(1)
        block.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            y = call(x)
        y.float().square().sum().backward()
        return [p.grad.cpu() for p in block.parameters()]

    found = gradients(lambda x: checkpoint(block, x, use_reentrant=use_reentrant))
    torch.testing.assert_close(found, gradients(block), rtol=0, atol=0)


OVERFLOWS = (2, 6, 7)


def train_with_scaler(device, make_optimizer, clip):
    torch.manual_seed(0)
    model = nn.Linear(4, 3).to(device)
    optimizer = make_optimizer(model.parameters())
    scaler = torch.amp.GradScaler(device, init_scale=64.0, growth_interval=2)
    weights, scales, metrics = [], [], []
    for step in range(10):
        wholeop.reset_metrics()
        x = sample(5, 4) * (INF if step in OVERFLOWS else 1)
        with torch.autocast(device, torch.float16):
            loss = F.mse_loss(model(x.to(device)), sample(5, 3).to(device))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
        weights.append(model.weight.detach().to("cpu", copy=True))
        metrics.append(wholeop.metrics())
    return weights, scales, metrics


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("make_optimizer", "clip"),
    [
        (lambda params: torch.optim.AdamW(params, 0.01), True),
        (lambda params: torch.optim.AdamW(params, 0.01, fused=True), False),
        (lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, fused=True), True),
    ],
    ids=["adamw", "fused_adamw", "fused_sgd"],
)
def test_the_scaler_skips_overflows_and_does_not_recompile(make_optimizer, clip):
    expected, expected_scales, _ = train_with_scaler("cpu", make_optimizer, clip)
    weights, scales, metrics = train_with_scaler(DEVICE, make_optimizer, clip)
    assert scales == expected_scales
    assert_near(weights, expected, torch.float16)
    assert [i for i in range(1, 10) if torch.equal(weights[i], weights[i - 1])] == [*OVERFLOWS]
    assert [step.compiles for step in metrics[4:]] == [0] * 6


def test_only_the_cpus_autocast_around_device_tensors_gets_a_warning(tmp_path, fresh_dynamo):
    def step(x):
        with torch.autocast("cpu"):
            y = x @ x
            with torch.autocast(x.device.type, enabled=False):
                return y, x @ x

    x = sample(2, 2).requires_grad_()
    moved = x.detach().to(DEVICE)
    torch.set_warn_always(True)
    try:
        with pytest.warns(UserWarning, match=r'"cpu"\) has no effect.*test_autocast.py:\d+'):
            assert step(moved)[0].dtype == torch.float32
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*has no effect")
            wholeop.export(step, x, tmp_path)
            with torch.autocast("cpu"):
                (x @ x).to(DEVICE)
                with torch.autocast(DEVICE):
                    assert (moved @ moved).dtype == torch.bfloat16
                torch.compile(lambda x: (x @ x).sum(), backend="wholeop")(x).backward()
    finally:
        torch.set_warn_always(False)
