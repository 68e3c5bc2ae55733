"""The interpreter gives eager's values, and XLA's where eager has no say."""

import pytest
import torch
from op_cases import CASES, DIFFERENTIABLE, prepare
from torch import nn

import wholeop
from support import DEVICE, assert_parity, interpreting, outputs_and_gradients, rotating, sample

pytestmark = pytest.mark.compiled

# They are built on the singular value decomposition.
ONLY_FOR_XLA = {"spectra", "lstsq"}


@pytest.fixture(autouse=True)
def always():
    with interpreting("always"):
        yield


@pytest.mark.parametrize("name", CASES)
def test_each_case(name):
    function, inputs = prepare(name)
    for kernels in (True, False):
        with wholeop.options(kernels=kernels):
            assert_parity(function, *inputs, differentiate=name in DIFFERENTIABLE)
    assert (wholeop.metrics().compiles > 0) == (name in ONLY_FOR_XLA)


@pytest.mark.parametrize(
    "ways", [("never", "always"), ("always", "never")], ids=["xla first", "aten first"]
)
@pytest.mark.parametrize("name", rotating(DIFFERENTIABLE, "mixed"))
def test_one_way_saves_what_the_others_gradient_reads(name, ways):
    def apart(*leaves):
        with interpreting(ways[0]):
            outputs = function(*leaves)
            wholeop.sync()
        return outputs

    function, inputs = prepare(name)
    with interpreting(ways[1]):
        assert_parity(apart, *inputs)


def both_ways(function, *inputs, differentiate=False):
    def run():
        torch.manual_seed(1)
        wholeop.reset_metrics()
        return outputs_and_gradients(function, inputs, DEVICE, differentiate)

    interpreted = run()
    assert wholeop.metrics().interpreted == wholeop.metrics().executions > 0
    with interpreting("never"):
        compiled = run()
    assert wholeop.metrics().interpreted == 0
    return interpreted, compiled


def test_random_numbers_are_those_of_the_compiled_program():
    def draw(x):
        return [torch.rand_like(x), torch.bernoulli(x), nn.functional.dropout(x, 0.3)]

    for kernels in (True, False):
        with wholeop.options(kernels=kernels):
            torch.testing.assert_close(*both_ways(draw, torch.rand(7, 33)), rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 33, 40_001])
def test_noise_and_orders_are_those_of_the_compiled_program(count):
    def draw(x):
        orders = [
            torch.randperm(count, dtype=kind, device=x.device) for kind in (None, torch.int32)
        ]
        whole = [torch.randint(-7, end, (count,), device=x.device) for end in (1000, 2**62 + 9)]
        coins = [x.clone().bernoulli_(p) for p in (0, 0.3, 1)]
        noise = [x.clone().normal_(3, 0.5), torch.normal(x.expand(2, count) + 3, x + 0.5)]
        return *orders, *whole, *coins, *noise, x.clone().uniform_(-2, 5)

    torch.testing.assert_close(*both_ways(draw, torch.zeros(count)))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integers_at_their_limits(dtype):
    info = torch.iinfo(dtype)
    edges = torch.tensor([info.min, info.min + 1, -1, 0, 1, 7, 64, info.max]).to(dtype)
    floats = torch.tensor([float("nan"), -1e30, -1.5, 2.5, 2.0**31, 2.0**63, float("inf")])

    def compute(a, b, x):
        divisor = b + (b == 0)
        whole = [a.div(divisor, rounding_mode="trunc"), a // divisor, a.fmod(divisor), a % divisor]
        return [*whole, a << b, a >> b, a * b, a.maximum(b), a.cumsum(0), x.to(dtype)]

    torch.testing.assert_close(*both_ways(compute, edges[:, None], edges, floats))


@pytest.mark.parametrize("shape", [(1,), (6,), (40, 2), (5, 3000)])
def test_categories_are_those_of_the_compiled_program(shape):
    def draw(x):
        rows = [x, x.mT.contiguous().mT] if x.dim() == 2 else [x]
        return [each.multinomial(count, count > 1) for each in rows for count in (1, 50)]

    weights = torch.rand(shape) * (torch.rand(shape) < 0.5)
    weights[..., shape[-1] // 2] = 0.25
    torch.testing.assert_close(*both_ways(draw, weights), rtol=0, atol=0)


def test_ties_and_nan_are_ordered_as_when_compiled():
    x = torch.tensor([0.0, float("nan"), -0.0, 2, 2, -float("inf"), -float("nan"), 2]).repeat(2, 1)

    def order(x):
        sorts = (x.sort(descending=True), x.sort(), x.cummax(1), x.max(1))
        # Eager's topk leaves the order of ties open.
        best = [x.topk(5, largest=largest).values for largest in (True, False)]
        return [*(result.indices for result in sorts), x.argmin(1), *best]

    torch.testing.assert_close(*both_ways(order, x), equal_nan=True)


def test_the_last_write_to_a_place_wins():
    places = torch.randint(5, (50_000,))
    write = lambda x, i: x.new_zeros(5).index_put((i,), x)  # noqa: E731
    torch.testing.assert_close(*both_ways(write, sample(50_000), places))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_give_the_same_bits(dtype):
    def block(x, weight, scale):
        hidden = nn.functional.gelu(nn.functional.linear(x, weight))
        heads = nn.functional.layer_norm(hidden, (64,), scale).view(2, 2, 64, 64)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    inputs = [sample(*shape, dtype=dtype) for shape in ((256, 96), (64, 96), (64,))]
    interpreted, compiled = both_ways(block, *inputs)
    assert len(wholeop.metrics().kernels) >= 3
    torch.testing.assert_close(interpreted, compiled, rtol=0, atol=0)
    # Attention's kernel flushes denormals, and PyTorch's threads must not go on doing so.
    assert (torch.full((1_000_000,), 1e-30) * 1e-10).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_updates_in_place_spare_what_is_still_held(dtype):
    weight = nn.Parameter(torch.ones(300, dtype=dtype).to(DEVICE))
    optimizer = torch.optim.SGD([weight], lr=1.0)
    history = []
    for step in range(6):
        # Buffers pass between XLA and the interpreter, read and unread, copied and not.
        with interpreting("never" if step % 3 == 0 else "always"):
            if step % 2 == 0:
                history.append(weight.detach().clone())
            assert weight.tolist() == [1 - step] * 300
            weight.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [kept[0].item() for kept in history] == [1, -1, -3]
    assert wholeop.metrics().kernels["sgd"] == 6


def test_results_that_were_one_value_do_not_share_memory():
    x = torch.zeros(2, 3).to(DEVICE)
    copies = [x.view(6).clone(), x.view(3, 2).clone(), (y := x + 0), y.view(6).clone()]
    wholeop.sync()
    for i, each in enumerate(copies):
        each.view(-1)[0] = i + 1
        wholeop.sync()
    assert [each.sum().item() for each in (x, *copies)] == [0, 1, 2, 3, 4]


def test_the_callers_autocast_and_modes_do_not_reach_in():
    a, b = sample(1, 40), sample(40, 3)
    product = a.to(DEVICE) @ b.to(DEVICE)
    with torch.autocast("cpu"), torch.inference_mode(), wholeop.options(kernels=False):
        wholeop.sync()
    torch.testing.assert_close(product.cpu(), a @ b)
    assert wholeop.metrics().interpreted == 1


def test_sums_into_one_place_repeat_exactly():
    x, places = sample(200_000).to(DEVICE), torch.randint(3, (200_000,)).to(DEVICE)
    sums = {tuple(x.new_zeros(3).index_put((places,), x, True).tolist()) for _ in range(10)}
    assert len(sums) == 1


@pytest.mark.parametrize("shape", [(), (1,), (7,), (3, 1), (2, 3, 7), (90, 100)])
def test_small_arithmetic_in_any_layout(shape):
    def compute(a, b):
        b = b.mT if b.dim() == 2 else b
        pairs = [(a, b), (b, a), (a, a.flip(-1)), (a[..., :1], b)] if a.dim() else [(a, b)]
        results = [[x + y, x.sub(y, alpha=3), x * y, x / y, 2 - x, x / 3] for x, y in pairs]
        return [*(each for row in results for each in row), (-a).relu(), a.tanh(), a.sigmoid()]

    last = shape[-1] if shape else 4
    assert_parity(compute, sample(*shape), 4 + torch.rand(last, 1), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (3, 1), (2, 3, 7), (32, 64), (90, 100)])
def test_small_reductions_in_any_layout(shape):
    def compute(x):
        tied = x.round()
        spoiled = tied.where(x < 1, torch.nan)
        results = []
        for each in (x, tied, spoiled, x.permute([*range(x.dim())][::-1])):
            results += [each.sum(), each.argmax(), each.sum(dtype=torch.float64)]
            for dim in range(-x.dim(), x.dim()):
                results += [each.sum(dim), each.sum(dim, keepdim=True), each.argmax(dim)]
                results += [each.mean(dim), (each > -1).all(dim), (each > 1).any(dim)]
            results += [each.mean(), (each > 1).any(), (each > -9).all(), (each > 0).all(())]
            results += [each.sum(dims) for dims in ((0, 1), (2, 0), (-1, 1)) if x.dim() == 3]
        return results

    assert_parity(compute, sample(*shape), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dim", [0, 1, (0, 1)])
def test_a_small_logsumexp_of_extremes(dim):
    edges = torch.tensor([-torch.inf, -3e38, -200, 0, 1e-3, 90, 3e38, torch.inf, torch.nan])
    for x in (torch.cartesian_prod(edges, edges), sample(30, 7) * 50):
        assert_parity(lambda x: x.logsumexp(dim), x, differentiate=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.complex128])
def test_a_small_roll_by_any_distance(dtype):
    def rolls(x):
        ways = [(x, 0), (x, -2), (x, 2), (x.transpose(0, 2), 0), (x[:, :1], 1), (x[0, 0, 0], None)]
        return [y.roll(shift, dim) for y, dim in ways for shift in (0, 1, -1, 4, -4, 13, -13)]

    assert_parity(rolls, sample(3, 4, 5).relu().to(dtype), differentiate=False, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(5,), (5, 19), (5, 2, 3)])
@pytest.mark.parametrize("places", [4, [], [4, -1, 0, 4, -5], [[1, 2], [1, -3]]])
def test_rows_that_are_read_twice_get_both_gradients(shape, places):
    def compute(table, indices):
        rows = table[indices]
        return rows.sin(), table.index_put((indices,), rows.flip(-1), accumulate=True), table

    assert_parity(compute, sample(*shape), torch.tensor(places, dtype=torch.long))


def test_an_op_gets_the_layout_that_eager_gave_it():
    """This op reads its indices as if they were dense, and its caller's copy records no op."""

    def run(table, indices):
        return nn.functional.embedding_bag(indices[::2], table, indices[:2] * 0, mode="mean")

    assert_parity(run, sample(10, 3), torch.arange(10))


def test_a_bad_index_is_still_reported():
    x = sample(4).to(DEVICE)
    with pytest.raises(IndexError, match="out of range"):
        x[x.argmax() + torch.tensor([4]).to(DEVICE)].cpu()
    assert wholeop.metrics().interpreted > 0


def test_what_only_xla_takes_is_compiled():
    assert torch.randn(3, dtype=torch.complex64, device=DEVICE).cpu().isfinite().all()
    kernel = wholeop.kernel("composite.gelu")(lambda x, approximate: x + 1)
    try:
        assert nn.GELU()(torch.zeros(2).to(DEVICE)).tolist() == [1, 1]
    finally:
        kernel.remove()
    assert wholeop.metrics().interpreted == 0
