"""Kinds of fault that users have reported against other compilers for PyTorch.

Each function takes a device, and gives tensors that must be the same there as on the CPU.
"""

import io
import itertools

import torch
import torch.nn.functional as F
from torch import nn

from support import INF, NAN, sample

REPORTS = {}


def report(function):
    REPORTS[function.__name__] = function
    return function


def with_gradients(device, function, *inputs):
    """The results of a call, then its gradients for uneven cotangents."""
    leaves = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in inputs]
    results = function(*leaves)
    results = [results] if torch.is_tensor(results) else list(results)
    outputs = [y for y in results if y.requires_grad]
    cotangents = [sample(*y.shape, dtype=y.dtype).to(device) for y in outputs]
    return [
        *results,
        *torch.autograd.grad(outputs, [x for x in leaves if x.requires_grad], cotangents),
    ]


def for_each(variants, device, function, *inputs):
    """`function` takes a variant, and then the inputs."""
    calls = (lambda *x, variant=variant: function(variant, *x) for variant in variants)
    return [y for call in calls for y in with_gradients(device, call, *inputs)]


def read(x):
    return x.detach().to("cpu", copy=True)


@report
def gelu_follows_its_approximation(device):
    x = torch.linspace(-5, 5, 41)
    return for_each(["tanh", "none"], device, lambda how, x: F.gelu(x, approximate=how), x)


@report
def ignored_labels_are_not_counted(device):
    def loss(variant, x, labels, weight):
        ignored, smoothing = variant
        labels = labels.masked_fill(labels == 1, ignored)
        settings = {"ignore_index": ignored, "label_smoothing": smoothing}
        return F.cross_entropy(x, labels, weight.detach().abs(), **settings) + weight.sum()

    labels = torch.tensor([[1, 0], [2, 1], [1, 3]])
    variants = [(-100, 0), (0, 0), (255, 0.1)]
    return for_each(variants, device, loss, sample(3, 4, 2), labels, sample(4))


@report
def the_padding_row_gets_no_gradient(device):
    def look_up(variant, ids, table):
        return F.embedding(ids, table, variant[0], scale_grad_by_freq=variant[1])

    ids = torch.tensor([[4, 4, 0], [3, 4, 0]])
    return for_each([(0, False), (-1, True), (3, True)], device, look_up, ids, sample(5, 2))


@report
def running_statistics_follow_the_momentum(device):
    norms = [nn.BatchNorm1d(2, momentum=0.6), nn.BatchNorm1d(2, momentum=None)]
    norms = nn.ModuleList([*norms, nn.InstanceNorm1d(2, track_running_stats=True)]).to(device)
    outputs = []
    for step in range(3):
        x = (sample(2, 2, 3) * 3 - step).to(device)
        outputs += [norm.train(step < 2)(x) for norm in norms]
    return [*outputs, *norms.buffers()]


@report
def average_pooling_divides_overhanging_windows(device):
    def pool(variant, x):
        return F.avg_pool2d(x, (3, 4), (2, 3), (1, 1), True, *variant)

    variants = [(True, None), (False, None), (False, 5)]
    return for_each(variants, device, pool, sample(2, 6, 9))


@report
def max_pooling_numbers_its_ties(device):
    def pool(settings, x):
        return F.max_pool2d(x, (3, 2), return_indices=True, **settings)

    variants = [{"ceil_mode": True}, {"stride": (1, 2), "dilation": 2, "padding": 1}]
    return for_each(variants, device, pool, sample(2, 2, 7, 5).round())


@report
def output_padding_is_computed(device):
    def convolve(settings, x, weight, bias):
        return F.conv_transpose2d(x, weight, bias, groups=2, padding=(1, 2), **settings)

    variants = [{"stride": 3, "output_padding": (2, 1)}, {"dilation": 2, "output_padding": 1}]
    return for_each(variants, device, convolve, sample(2, 4, 3, 4), sample(4, 1, 2, 3), sample(2))


@report
def attention_masks_need_not_be_square(device):
    def attend(query, key, bias):
        variants = [{"is_causal": True, "scale": 0.7}, {"attn_mask": bias}, {"attn_mask": bias > 0}]
        results = [F.scaled_dot_product_attention(query, key, -key, **v) for v in variants]
        return [*results, F.scaled_dot_product_attention(key, query, query, is_causal=True)]

    return with_gradients(
        device, attend, sample(2, 2, 6, 4), sample(2, 2, 3, 4), sample(2, 1, 6, 3)
    )


@report
def remainders_take_the_sign_of_the_divisor(device):
    results = []
    for dtype in (torch.int8, torch.int64, torch.float32, torch.bfloat16):
        a = torch.tensor([-13, -6, 0, 5, 13], dtype=dtype).to(device)
        b = torch.tensor([[-3], [5]], dtype=dtype).to(device)
        results += [a % b, a % -4, 7 % b, a % 2.5, a.fmod(b), a // b, a // -2]
        results.append(a.div(b, rounding_mode="trunc"))
    return results


@report
def scatters_take_a_smaller_index(device):
    def scatter(x, source, distinct, repeated):
        results = [
            x.scatter(1, distinct, source[:2, :2]),
            x.scatter_add(1, repeated, source[:2, :3]),
        ]
        for how, include_self in itertools.product(["sum", "mean", "amin", "prod"], [False, True]):
            results.append(
                x.scatter_reduce(1, repeated, source[:2, :3], how, include_self=include_self)
            )
        return [*results, x.detach().scatter(1, distinct, source.detach())]

    indices = torch.tensor([[3, 0], [1, 2]]), torch.tensor([[2, 2, 0], [1, 1, 1]])
    return with_gradients(device, scatter, sample(3, 4), sample(4, 5), *indices)


@report
def repeated_updates_accumulate(device):
    def put(x, values, rows):
        return [
            x.index_put((rows,), values, accumulate=True),
            x.index_put((rows, rows.flip(0)), values[:, 0], accumulate=True),
            x.index_put((rows,), values[0, 0], accumulate=True),
            x[rows],
        ]

    return with_gradients(device, put, sample(3, 3), sample(5, 3), torch.tensor([2, -1, 0, 2, -3]))


@report
def banned_classes_do_not_spoil_the_loss(device):
    logits = sample(3, 20)
    logits[0, 1:], logits[1, ::2] = -INF, -INF

    def loss(reduction, x, labels):
        return F.cross_entropy(x, labels, reduction=reduction)

    return for_each(["mean", "none"], device, loss, logits, torch.tensor([0, 7, 19]))


@report
def a_batch_of_ignored_labels_has_no_gradient(device):
    def loss(reduction, x, labels):
        return F.cross_entropy(x, labels, reduction=reduction)

    return for_each(["mean", "sum", "none"], device, loss, sample(3, 5), torch.full((3,), -100))


@report
def softmax_takes_spread_logits(device):
    logits = torch.tensor([[1e4, 0, 9999.5, -1e4], [-900, -901, -2000, -899], [0, 90, 180, 179]])
    variants = itertools.product([torch.softmax, torch.log_softmax, torch.logsumexp], [0, 1])
    return for_each(variants, device, lambda variant, x: variant[0](x, variant[1]), logits)


@report
def norms_take_a_large_mean(device):
    # These values and their means are exact in float32. Eager's own norms are good to only 1e-4.
    x = (sample(4, 4, 8) * 8).round() / 4 - 4096
    x = x.double() if device == "cpu" else x.to(device)
    results = [F.layer_norm(x, (8,)), F.batch_norm(x, None, None, training=True), x.var(2)]
    return [y.float() for y in (*results, F.group_norm(x, 2), F.instance_norm(x), x.std())]


@report
def nan_survives_clamps_and_extremes(device):
    x = torch.tensor([2.5, NAN, INF, -0.5, -INF]).to(device)
    long = F.pad(x, (5000, 3000))
    results = [x.clamp(-1, 1), x.clamp(max=0), x.clamp(x.flip(0)), x.clamp(min=NAN), x.relu()]
    results += [F.hardtanh(x), x.minimum(x.flip(0)), *x.max(0), *x.cummin(0)]
    return [*results, long.max(), long.amin(), long.argmax(), F.max_pool1d(x[None], 2)]


@report
def numbers_do_not_widen_half_types(device):
    results = []
    for dtype in (torch.bfloat16, torch.float16):
        x, wide = sample(2, 3, dtype=dtype).to(device), torch.tensor(1.25).double().to(device)
        results += [x + 0.1, 2 - x, x / 3, x**2, x * wide, x * wide[None], x.clone().sub_(wide)]
        results += [torch.where(x > 0, x, 0.5), x * torch.arange(3, device=device)]
    return results


@report
def norms_take_half_inputs_with_float_parameters(device):
    norms = nn.ModuleList([nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(2)]).to(device)
    x = sample(2, 4, 3, 2, dtype=torch.bfloat16)
    results = [norm(x.to(device)) for norm in norms[1:]] + with_gradients(device, norms[0], x)
    return [*results, *norms.buffers(), norms[0].eval()(x.to(device))]


@report
def long_half_sums_keep_growing(device):
    x = torch.full((2, 3072), 0.75, dtype=torch.bfloat16).to(device)
    results = [x.sum(), x.T.mean(0), x.cumsum(1)[:, -1], x.norm(), x @ x.T, x.logsumexp(1)]
    return [*results, x.softmax(1)[:, 0] * 2048, x.log_softmax(1)[:, 0], x.half().mean()]


@report
def integer_sums_widen(device):
    results = []
    for value, dtype in [
        (1, torch.bool),
        (200, torch.uint8),
        (-100, torch.int8),
        (2**19, torch.int32),
    ]:
        x = torch.full((2, 3), value, dtype=dtype).to(device)
        results += [x.sum(), x.sum(1), x.cumsum(1), x.prod(1), x.cumprod(0)]
    return [*results, (x * 2**11).sum()]


@report
def powers_mix_integers_and_floats(device):
    n = torch.tensor([0, 2, 3, 30]).to(device)
    base = torch.tensor([-1.5, 0.0, -0.25, 2.0])
    results = with_gradients(device, lambda x: [x**0, x**1, x**2.0, x**5, x**n], base)
    return [*results, 0.5**n, (-0.5) ** n, 2**n, n**0.5, n**-1.0, n**3, n.bool() ** 2.0]


@report
def views_outlive_a_run(device):
    base = sample(4, 6).to(device) + 1
    corner, diagonal = base.view(2, 2, 6)[1, :, 3:], base.diagonal()
    seen = [read(corner), read(base)]
    corner[1] = 5.0
    seen.append(read(diagonal))
    diagonal.neg_()
    seen.append(read(base))
    base.mul_(3)
    return [*seen, corner, diagonal]


@report
def views_of_slices_keep_their_offset(device):
    tail = sample(3, 5).to(device)[1:, 2:]
    views = [tail.as_strided((2, 2), (1, 3)), tail.as_strided((4,), (2,), 3), tail.unbind(1)[2]]
    return [*views, *(view * 2 for view in views), tail.split(1)[1].squeeze().unfold(0, 2, 1) + 1]


@report
def pending_work_keeps_an_overwritten_value(device):
    state = sample(2, 3).to(device)
    waiting = [state.exp(), state.clone(), state.T.contiguous(), state.to(torch.float64)]
    state.mul_(-2)
    first = read(state)
    waiting.append(state[1] + 1)
    state[1].zero_()
    return [first, read(state), *waiting]


@report
def an_op_and_its_in_place_twin_differ(device):
    a, b = sample(5).to(device), sample(5).to(device)
    calls = [lambda: a.add_(b), lambda: a + b, lambda: torch.add(a, b, out=b), lambda: a.add_(a)]
    return [read(x) for call in calls * 2 for x in (call(), a, b)]


@report
def a_rate_may_equal_another_scalar(device):
    weight = sample(3).to(device).requires_grad_()
    optimizer = torch.optim.SGD([weight], momentum=0.75, weight_decay=0.5)
    seen = []
    for rate in (1.0, 0.0, 0.75, 0.5, 2.0, 1.0, 0.1):
        optimizer.param_groups[0]["lr"] = rate
        weight.grad = weight.detach().cos()
        optimizer.step()
        seen.append(read(weight))
    return seen


@report
def a_scalar_has_dimension_zero(device):
    def each(x):
        names = (
            "sum mean prod amax cumsum cumprod logsumexp softmax log_softmax squeeze flip argmin"
        )
        results = [getattr(x, name)(dim) for name in names.split() for dim in (0, -1)]
        index = x.new_zeros((), dtype=torch.long)
        return [*results, *x.min(0), *x.sort(0), *x.topk(1), x.gather(0, index), x.transpose(-1, 0)]

    return with_gradients(device, each, sample())


@report
def indexing_takes_empty_tensors(device):
    def pick(x, empty, none):
        results = [x.index_select(1, none), x[none], x.gather(1, none.view(3, 0)), empty[none]]
        results += [F.embedding(none, x), x.index_add(0, none, empty), torch.cat([empty, x])]
        return [*results, empty.sum(0), empty.T @ empty, empty.softmax(0), empty.prod(0)]

    return with_gradients(
        device, pick, sample(3, 2), sample(0, 2), torch.zeros(0, dtype=torch.long)
    )


@report
def ops_made_of_others_keep_their_gradients(device):
    def each(x):
        results = [x.var(), x.std(1), torch.einsum("ij,ik->kj", x, x), x.T.flatten()[4:]]
        return [*results, F.normalize(x), F.cosine_similarity(x, x.flip(0)), x.repeat(2, 1).cov()]

    return with_gradients(device, each, sample(4, 3))


@report
def tied_weights_stay_one(device):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 3), nn.Linear(3, 4))
    model[2].weight = model[0].weight
    model.double().to(device).float()
    ids = torch.tensor([3, 0, 3]).to(device)
    F.cross_entropy(model(ids), 3 - ids).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return [*model.parameters(), model[2].weight]


@report
def each_step_drops_other_elements(device):
    def step():
        x = torch.ones(4096, device=device, requires_grad=True)
        y = F.dropout(x, 0.5)
        y.sum().backward()
        return read(y), read(x.grad)

    torch.manual_seed(3)
    (first, grad), (second, _), (third, _) = step(), step(), step()
    torch.manual_seed(3)
    shares = [(a == b).float().mean() for a, b in [(first, 0), (first, second), (second, third)]]
    fair = [(share - 0.5).abs() < 0.05 for share in shares]
    return [*fair, first.unique(), first == grad, first == step()[0]]


@report
def training_resumes_from_a_file(device):
    x = sample(4, 3).to(device)

    def start():
        model = nn.Linear(3, 2).to(device)
        return model, torch.optim.AdamW(model.parameters(), lr=0.1)

    def train(model, optimizer):
        for _ in range(2):
            model(x).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [read(parameter) for parameter in model.parameters()]

    original, file = start(), io.BytesIO()
    train(*original)
    torch.save([part.state_dict() for part in original], file)
    results = train(*original)
    for place in ("cpu", None):
        file.seek(0)
        resumed = start()
        for part, state in zip(resumed, torch.load(file, map_location=place), strict=True):
            part.load_state_dict(state)
        results += train(*resumed)
    return results
