"""What an error undoes, what it leaves, and where it is raised."""

import contextlib
import copy
import io
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint

import wholeop
from support import DEVICE, NAN, composites, interpreting, run_python, sample
from wholeop.engine import xla


def bad_lookup(device=DEVICE):
    return torch.ones(3, device=device)[(torch.ones(2, device=device) * 9).long()]


def on_host(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), tree)


def assert_like_eager(train):
    found = []
    for device in ("cpu", DEVICE):
        torch.manual_seed(0)
        with wholeop.options(strict=True):
            found.append(on_host(train(device)))
    torch.testing.assert_close(found[1], found[0])


def labels_from(x, is_bad):
    return (x[:, 0].sigmoid() * 3 + 4 * is_bad).long()


def unused_sample(model, x, is_bad):
    torch.multinomial((x * (NAN if is_bad else 1)).softmax(1), 1)
    return model(x).square().mean()


def label_before_the_model(model, x, is_bad):
    picked = x.gather(1, labels_from(x, is_bad)[:, None])
    return (model(x) * picked).mean()


def checkpointed(is_reentrant):
    def loss_of(model, x, is_bad):
        logits = checkpoint(model, x.requires_grad_(), use_reentrant=is_reentrant)
        return F.cross_entropy(logits, labels_from(x, is_bad))

    return loss_of


LOSSES = {
    "label": lambda m, x, bad: F.cross_entropy(m(x), labels_from(x, bad)),
    "targets of 255": lambda m, x, bad: F.binary_cross_entropy(
        m(x).sigmoid(), x.sigmoid() + 255 * bad
    ),
    "unused result": unused_sample,
    "before the model": label_before_the_model,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_refused_batch_in_gradient_accumulation(name):
    def train(device):
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)).to(device)
        optimizer, refused = optim.SGD(model.parameters(), 0.1, momentum=0.5), []
        total = torch.zeros((), device=device)
        for batch, x in enumerate(sample(8, 6, 4)):
            try:
                loss = LOSSES[name](model, x.to(device), batch in (0, 3))
                total += loss.detach()
                loss.backward()
            except (IndexError, RuntimeError):
                refused.append(batch)
                continue
            if batch % 2 == 1:
                optimizer.step()
                optimizer.zero_grad(set_to_none=batch != 1)
        torch.save(model.state_dict(), io.BytesIO())
        return refused, total, model.state_dict(), optimizer.state_dict()["state"]

    assert_like_eager(train)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.LBFGS])
def test_a_refused_batch_in_a_closure(kind):
    def train(device):
        model = nn.Linear(4, 4).to(device)
        optimizer = kind(
            model.parameters(), 0.1, **({"max_iter": 2} if kind is optim.LBFGS else {})
        )
        for batch in range(3):
            x = sample(6, 4).to(device)

            def closure(x=x, batch=batch):
                optimizer.zero_grad()
                loss = LOSSES["label"](model, x, batch == 1)
                loss.backward()
                return loss

            with pytest.raises(IndexError) if batch == 1 else contextlib.nullcontext():
                optimizer.step(closure)
        return model.state_dict()

    assert_like_eager(train)


class Stumbling(optim.Optimizer):
    """Changes everything that an optimizer can, and then does what it is told."""

    def __init__(self, params):
        super().__init__(params, {"rate": 1.0})
        self.inner = optim.Adam(self.param_groups[0]["params"], 0.1)

    @torch.no_grad()
    def step(self, then=lambda: None, /, *_):
        self.inner.step()
        first, second = self.param_groups[0]["params"]
        first.sub_(first.grad)
        second.data = second.data - second.grad
        self.param_groups[0]["rate"] /= 2
        self.state[first].setdefault("seen", []).append(first.grad.clone())
        then()


@pytest.mark.parametrize(
    ("stumble", "error"),
    [
        (lambda _: 1 / 0, ZeroDivisionError),
        (lambda weight: weight.sum().item() / 0, ZeroDivisionError),
        (lambda _: bad_lookup(), IndexError),
    ],
    ids=["exception", "exception after a read", "check"],
)
def test_an_update_that_fails_half_way_is_undone(stumble, error):
    model = nn.Linear(3, 2).to(DEVICE)
    optimizer = Stumbling(model.parameters())
    model(sample(4, 3).to(DEVICE)).sum().backward()
    optimizer.step()

    def state():
        found = [model.state_dict(), optimizer.state_dict(), optimizer.inner.state_dict()["state"]]
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.cpu().clone(), found)

    before = state()
    with pytest.raises(error):
        optimizer.step(lambda: stumble(model.weight), None)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "next_event",
    [
        wholeop.sync,
        lambda: torch.ones(1).to(DEVICE).item(),
        lambda: optim.SGD([torch.ones(1, device=DEVICE, requires_grad=True)]).step(),
        lambda: torch.ones(1, device=DEVICE, requires_grad=True).sin().sum().backward(),
    ],
    ids=["sync", "read", "step", "backward"],
)
def test_an_error_with_an_unused_result_comes_once_with_its_line(next_event):
    bad_lookup()
    line = bad_lookup.__code__.co_firstlineno + 1
    with pytest.raises(IndexError, match=rf"index 9 .*\n  recorded at .*transactions.py:{line};"):
        next_event()
    next_event()


def test_an_error_with_an_unused_result_in_a_composite_of_the_users():
    @wholeop.composite("example.unused_lookup")
    def doubled(x):
        x[(x * 9).long()]
        return x * 2

    assert doubled(torch.zeros(3).to(DEVICE)).tolist() == [0] * 3
    with pytest.raises(IndexError, match="index 9"):
        doubled(torch.ones(3).to(DEVICE)).tolist()


def test_an_error_that_nothing_reads_is_shown_at_exit():
    result = run_python(
        "-c", "import torch, wholeop\nx = torch.ones(2, device='wholeop')\nx[(x * 9).long()]"
    )
    assert "IndexError: index: index 9 is out of range" in result.stderr


def test_a_backward_pass_that_has_run_its_checks_can_still_be_shown():
    x = torch.full((3,), 0.5).to(DEVICE).requires_grad_()
    F.binary_cross_entropy(x, x.detach()).backward()
    assert wholeop.metrics().executions == 1
    assert composites(wholeop.stablehlo(F.gelu(x.grad))) == [
        "binary_cross_entropy_backward",
        "gelu",
    ]
    x.grad.cpu()
    assert composites(wholeop.stablehlo(F.gelu(x.grad))) == ["gelu"]


def test_a_late_error_leaves_what_was_loaded_since():
    weight, count = torch.zeros(2).to(DEVICE), torch.zeros(2).to(DEVICE)
    count += 1
    bad_lookup()
    count += 1
    weight.copy_(torch.ones(2))
    with pytest.raises(IndexError):
        wholeop.sync()
    assert (weight.tolist(), count.tolist()) == ([1, 1], [1, 1])


@pytest.mark.parametrize("how", ["load_state_dict", "data", "views"])
def test_a_late_error_leaves_weights_that_were_put_back(how):
    def evaluate_with_zeros(device):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
        if how == "views":
            vector_to_parameters(parameters_to_vector(model.parameters()), model.parameters())
        model(sample(3, 4).to(device)).square().sum().backward()
        optim.SGD(model[1].parameters(), 0.1).step()
        kept = copy.deepcopy(model.state_dict())

        def load(state):
            model.load_state_dict(state, strict=False)
            for name, parameter in model.named_parameters() if how == "data" else ():
                parameter.data = state[name] * 1 if state is not kept else state[name]

        def evaluate():
            load({name: torch.zeros_like(x) for name, x in kept.items()})
            try:
                return bad_lookup(device)
            finally:
                load(kept)

        with pytest.raises(IndexError):
            evaluate().cpu()
        return model.state_dict()

    assert_like_eager(evaluate_with_zeros)


def test_a_save_that_meets_a_late_error_writes_what_eager_would_have(tmp_path):
    count = torch.zeros(2).to(DEVICE).add_(1)
    found = bad_lookup()
    count += 1
    with pytest.raises(IndexError):
        torch.save(count, tmp_path / "last.pt")
    with pytest.raises(IndexError):
        torch.save([count + 1, found], tmp_path / "last.pt")
    assert torch.load(tmp_path / "last.pt").tolist() == [1, 1]


def test_a_total_that_took_in_a_refused_loss_stops_no_later_batch():
    weight, total, refused = torch.ones(3).to(DEVICE).requires_grad_(), 0, []
    optimizer = optim.SGD([weight], 1)
    for batch in range(3):
        try:
            loss = weight.sum() + (bad_lookup().sum() if batch == 0 else 0)
            total = total + loss.detach()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        except IndexError:
            refused.append(batch)
    assert (refused, weight.tolist()) == ([0], [-1] * 3)
    for use in (total.item, total.exp, lambda: weight.detach()[0].add_(total)):
        with pytest.raises(IndexError, match="index 9"):
            use()
    assert weight.tolist() == [-1] * 3


def living_buffers(length):
    arrays = wholeop._native.with_engine(lambda engine: engine.client.device.client.live_arrays())
    return sum(array.shape == (length,) for array in arrays)


@pytest.mark.compiled
def test_a_tensor_that_is_always_pending_is_still_updated_in_place():
    weight = torch.ones(123).to(DEVICE).requires_grad_()
    for _ in range(8):
        loss = weight.square().sum()
        loss.backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None
        loss.item()
    assert 1 <= living_buffers(123) <= 2


def unaffordable(x):
    return (x.sum().expand(2**45) + 1).sort().values[0]


@pytest.mark.parametrize("when", ["never", "always"], ids=["compiled", "interpreted"])
def test_a_failed_allocation_keeps_the_changes_before_it(when):
    """Each of these is still pending when the program fails, and only the last is to blame."""
    with interpreting(when):
        weight = torch.ones(3, device=DEVICE).mul_(2)
        average = torch.zeros(3).to(DEVICE).lerp_(weight, 0.5)
        average += unaffordable(weight)
        weight += 1
        with pytest.raises(torch.OutOfMemoryError, match=r"\[35184372088832\], first recorded at"):
            wholeop.sync()
        wholeop.sync()
        assert (weight.tolist(), average.tolist()) == ([2] * 3, [1] * 3)


def test_the_line_to_blame_is_known_after_many_other_shapes():
    x = torch.ones(2500).to(DEVICE)
    # Of a size that no other test has recorded first.
    result = (x.sum().expand(2**45 + 7) + 1).sort().values[0]
    for length in range(1, len(x)):
        x[:length].neg()
    with pytest.raises(torch.OutOfMemoryError, match=r"first recorded at .*test_transactions"):
        result.item()


@pytest.mark.parametrize("fused", [False, True])
def test_a_failed_allocation_under_a_gradient_scaler(fused):
    def train(device):
        weight = torch.ones(3).to(device).requires_grad_()
        optimizer, scaler = optim.SGD([weight], 0.1, fused=fused), torch.amp.GradScaler(device)
        for batch in range(3):
            with pytest.raises(RuntimeError) if batch == 1 else contextlib.nullcontext():
                loss = weight.square().sum() * (unaffordable(weight.detach()) if batch == 1 else 1)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return weight, scaler.state_dict()

    assert_like_eager(train)


def test_a_failed_allocation_spares_the_parameters_on_the_cpu_too():
    weights = [torch.ones(2).to(device).requires_grad_() for device in ("cpu", DEVICE)]
    optimizer = optim.Adam(weights)
    weights[0].sum().backward()
    (weights[1].sum() * unaffordable(weights[1].detach())).backward()
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert ([weight.tolist() for weight in weights], optimizer.state) == ([[1, 1]] * 2, {})


@contextlib.contextmanager
def spare_memory(size):
    """With the heap's free blocks on top."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize("when", ["never", "always"], ids=["compiled", "interpreted"])
def test_a_batch_that_fits_the_machine_but_not_what_is_left(when):
    def train(device):
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Linear(2, 2))
        optimizer = optim.AdamW(model.to(device).parameters(), 0.1)
        rows = psutil.virtual_memory().total // 16

        def step(repeats):
            y = model(sample(4, 2).to(device))
            (
                y.sin().mean() * (y[0].detach().expand(repeats, 2) + 1).sort(0).values[0, 0]
            ).backward()
            optimizer.step()
            optimizer.zero_grad()

        step(1)
        kind = torch.OutOfMemoryError if device == DEVICE else RuntimeError
        with spare_memory(2**30), pytest.raises(kind, match="memory"):
            step(rows)
        step(1)
        return model.state_dict(), optimizer.state_dict()["state"]

    with interpreting(when):
        assert_like_eager(train)


@pytest.mark.compiled
def test_a_compiler_that_always_fails_costs_no_earlier_change(monkeypatch):
    weight = torch.ones(11).to(DEVICE).requires_grad_()
    optimizer = optim.SGD([weight], 1)
    weight.data.clamp_(max=0.5)
    weight.sum().backward()
    with monkeypatch.context() as patch:
        patch.setattr(xla.Engine, "compile", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            optimizer.step()
    assert (weight.tolist(), weight.grad) == ([0.5] * 11, None)


@pytest.mark.both_ways
@pytest.mark.parametrize("reason", ["nothing", "check", "kernel"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_weights_are_updated_in_place_whatever_could_fail(kind, reason):
    def address_of(tensor):
        return wholeop._native.read_shards(tensor._cdata, xla.Engine.address)

    model = nn.Linear(4, 4).to(DEVICE)
    optimizer = kind(model.parameters())
    addresses = set()
    with contextlib.ExitStack() as stack:
        if reason == "kernel":
            stack.enter_context(wholeop.kernel("composite.silu")(lambda x: F.silu(x)))
        for step in range(4):
            x = sample(6, 4).to(DEVICE)
            wholeop.reset_metrics()
            loss = LOSSES["label"](model, x, False) if reason == "check" else F.silu(model(x)).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            # The first step also fills the optimizer's state.
            assert wholeop.metrics().executions == (1 if reason == "nothing" else 2) + (step == 0)
            addresses.add(address_of(model.weight))
    assert len(addresses) == 1


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_an_error_stays_in_its_thread():
    with ThreadPoolExecutor(1) as other:
        kept = other.submit(bad_lookup).result()
        weight = torch.ones(2).to(DEVICE).requires_grad_()
        weight.sum().backward()
        optim.SGD([weight], 1).step()
        assert weight.tolist() == [0, 0]
        with pytest.raises(IndexError):
            other.submit(wholeop.sync).result()
        other.submit(wholeop.sync).result()
    with pytest.raises(IndexError):
        kept.cpu()


def test_a_bad_batch_from_another_thread_is_not_trained_on():
    weight, count = torch.ones(2).to(DEVICE).requires_grad_(), torch.zeros(2).to(DEVICE)
    batch = in_a_thread(lambda: (bad_lookup(), count.add_(1))[0])
    with pytest.raises(IndexError, match="index 9"):
        (weight * batch).sum().backward()
    wholeop.sync()
    assert (weight.tolist(), weight.grad, count.tolist()) == ([1, 1], None, [0, 0])


def test_a_read_of_a_tensor_that_another_thread_has_spoiled_gets_its_old_value():
    count = torch.zeros(2).to(DEVICE)
    count += bad_lookup()
    assert in_a_thread(count.tolist) == [0, 0]
    with pytest.raises(IndexError):
        wholeop.sync()


@pytest.mark.compiled
def test_what_one_thread_writes_and_another_computes_is_freed():
    state = torch.zeros(127).to(DEVICE)
    with ThreadPoolExecutor(1) as other:
        for _ in range(8):
            other.submit(state.add_, 1).result()
            state.sum().item()
        assert living_buffers(127) == 1


def test_the_error_of_a_thread_that_has_ended_is_printed():
    result = run_python(
        "-c",
        """
import threading, torch, wholeop
x = torch.ones(2).to("wholeop")
other = threading.Thread(target=lambda: (x.add_(1), x[(x * 9).long()], x.add_(1)))
other.start()
other.join()
wholeop.sync()
print(x.tolist())
""",
    )
    assert (result.returncode, result.stdout) == (0, "[2.0, 2.0]\n")
    assert result.stderr.count("IndexError: index: index 18 is out of range") == 1


@pytest.mark.compiled
def test_threads_do_not_cut_each_others_steps():
    """They meet after each layer, so that each one's step ends in the middle of the other's."""
    meeting = threading.Barrier(2, timeout=60)

    def train(job):
        width, head_start = job
        layers = [nn.Linear(width, width).to(DEVICE) for _ in range(2)]
        optimizer = optim.SGD([p for layer in layers for p in layer.parameters()], 0.1)
        for _ in range(head_start):
            meeting.wait()
        for _ in range(4):
            x = torch.ones(2, width).to(DEVICE)
            for layer in layers:
                x = layer(x).tanh()
                meeting.wait()
            x.sum().backward()
            meeting.wait()
            optimizer.step()
            optimizer.zero_grad()
        for _ in range(1 - head_start):
            meeting.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, [(13, 0), (17, 1)]))
    assert (wholeop.metrics().compiles, wholeop.metrics().executions) == (2, 8)
