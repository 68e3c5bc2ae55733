"""The vocabulary of the specification's formulas, and a way to run one."""

import builtins
import math
import re

import torch
import torch.nn.functional as F

from wholeop._bringup import specification_page
from wholeop._catalogue import specification


def tensor(x):
    return x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float64)


def reduction(function):
    def reduced(x, dims=None):
        dims = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
        return function(x, [*dims], True) if x.dim() and len(dims) else x

    return reduced


def windows(x, size, stride, padding, dilation, fill, ceil_mode=False, beyond=None, count=None):
    rank, lengths = len(size), x.shape[2:]
    stride, padding, dilation = ([*v] * (rank // len(v)) for v in (stride, padding, dilation))
    x = F.pad(x.double(), [n for p in padding[::-1] for n in (p, p)], value=float(fill))
    x = F.pad(
        x, [n for s in stride[::-1] for n in (0, s)], value=fill if beyond is None else beyond
    )
    for i, (k, s, p, d) in enumerate(zip(size, stride, padding, dilation, strict=True)):
        reach = (k - 1) * d + 1
        places = (lengths[i] + 2 * p - reach + (s - 1) * ceil_mode) // s + 1
        places -= ceil_mode and (places - 1) * s >= lengths[i] + p
        x = x.unfold(2 + i, reach, s).narrow(2 + i, 0, count[i] if count else places)[..., ::d]
    return x.flatten(2 + rank).flatten(2, 1 + rank)


def pull_back(function, operands, upstream):
    leaves = [x.detach().requires_grad_() for x in operands]
    pairs = [(y, g) for y, g in zip(function(*leaves), upstream, strict=False) if g is not None]
    if not pairs:
        return [None] * len(leaves)
    total = builtins.sum((y * g.reshape(y.shape)).sum() for y, g in pairs)
    return torch.autograd.grad(total, leaves, materialize_grads=True)


def adjoint(function, y, shape):
    x = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    found = function(x)
    return torch.autograd.grad(found, x, y.reshape(found.shape), create_graph=True)[0]


def random_bits(seed, offset, shape):
    """By the code that the page shows."""
    code = re.findall(r"```py\n(.*?)```", specification_page.page(), re.DOTALL)[0]

    def wrapped(function, bits):
        """Its products are exact, so each line is cut to the word's width."""
        body = re.search(rf"def {function}\(x\):\n((?:    .*\n)+)", code)[1]
        body = re.sub(r"x = (.*)", rf"x = (\1) % 2**{bits}", body)
        return f"def {function}(x):\n    x %= 2**{bits}\n{body}"

    names = {"seed": int(seed), "offset": int(offset)}
    exec(wrapped("mix64", 64) + wrapped("mix32", 32) + re.search("key = .*", code)[0], names)
    bits = re.search("bits = (.*)", code)[1]
    found = [eval(bits, names | {"index": index}) for index in range(math.prod(shape))]
    return torch.tensor(found).view(shape)


VOCABULARY = {
    **{
        name: lambda *xs, name=name: getattr(torch, name)(*map(tensor, xs))
        for name in (
            "exp",
            "log",
            "sqrt",
            "erf",
            "tanh",
            "sigmoid",
            "abs",
            "floor",
            "minimum",
            "maximum",
        )
    },
    "where": lambda condition, a, b: torch.where(condition, a, b),
    "pi": math.pi,
    "inf": math.inf,
    "sum": reduction(torch.sum),
    "average": reduction(torch.mean),
    "max": reduction(torch.amax),
    "norm": lambda x, order, dims=None: torch.linalg.vector_norm(x, order, dims or None, True),
    "shape": lambda x: list(x.shape),
    "rank": torch.Tensor.dim,
    "size": torch.numel,
    "broadcast_shapes": lambda *xs: list(torch.broadcast_shapes(*(x.shape for x in xs))),
    "reshape": torch.reshape,
    "concatenate": torch.cat,
    "einsum": torch.einsum,
    "arange": torch.arange,
    "zeros": lambda shape: torch.zeros(shape, dtype=torch.float64),
    "default": lambda x, y: y if x is None else x,
    "along": lambda x, dim, like: x if x is None else x.reshape(-1, *[1] * (like.dim() - dim - 1)),
    "split": lambda x, dim: x.chunk(2, dim),
    "first": lambda x, count, dim: x.narrow(dim, 0, count) if x.dim() else x,
    "take_along": lambda x, index, dim: x.gather(dim, index),
    "stable_order": lambda x, dim, descending: x.argsort(
        dim=dim, descending=descending, stable=True
    ),
    "one_hot": lambda x, count: (x[..., None] == torch.arange(count)).double(),
    "reduce": lambda x, how, count: (
        x if how == "none" else x.sum() / (count if how == "mean" else 1)
    ),
    "activate": lambda name, x: {
        "identity": x,
        "relu": x.relu(),
        "relu2": x.relu() ** 2,
        "silu": F.silu(x),
        "gelu": F.gelu(x),
        "gelu_tanh": F.gelu(x, approximate="tanh"),
    }[name],
    "bfloat16": lambda x: x.bfloat16().double(),
    **{function.__name__: function for function in (windows, pull_back, adjoint, random_bits)},
}


def run(name, given, shapes, dtype):
    """``shapes`` are those of the results, and ``dtype`` is what the floats stand for."""
    own = specification.of(name)

    def other(composite, **changes):
        results = [
            term for term, kind, _ in specification_page.terms(composite) if kind == "result"
        ]
        wanted = {"output": changes.pop("output").shape}
        found = run(composite, given | changes, wanted, dtype)
        return [found[x].reshape(wanted.get(x, found[x].shape)) for x in results]

    def gradients(*names, **changes):
        operands = {x: (given | changes)[x] for x in names if given[x] is not None}
        forward = lambda *xs: other(  # noqa: E731
            own.forward, output=given["grad_output"], **dict(zip(operands, xs, strict=True))
        )
        upstream = given["grad_output"], given.get("grad_final_state")
        found = (
            dict(zip(operands, pull_back(forward, operands.values(), upstream), strict=True))
            if operands
            else {}
        )
        return [found.get(x) for x in names] if names[1:] else found[names[0]]

    names = dict.fromkeys(term for term, _, _ in specification_page.terms(name))
    names |= {
        x: torch.full(shape, math.nan).double() for x, shape in shapes.items() if x not in given
    }
    names |= VOCABULARY | {k: x for k, x in given.items() if k in names}
    names |= {
        "gradients": gradients,
        "cross_entropy": lambda **changes: other("cross_entropy", **changes)[0],
        "round_like": lambda x, _: tensor(x) + (tensor(x).to(dtype).double() - tensor(x)).detach(),
        "epsilon": 2**-52 if dtype == torch.float64 else 2**-23,
    }
    exec(own.formula, names)
    return names
