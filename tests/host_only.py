"""Ops that have only a CPU kernel, and so fall back whatever the catalogue holds."""

import torch

_library = torch.library.Library("host_only", "DEF")


def define(schema, kernel):
    name = _library.define(schema)
    _library.impl(name, kernel, "CPU")
    return getattr(torch.ops.host_only, name).default


cube = define("cube(Tensor x) -> Tensor", lambda x: x**3)
cube_ = define("cube_(Tensor(a!) x) -> Tensor(a!)", lambda x: x.pow_(3))
positives = define("positives(Tensor x) -> Tensor", lambda x: x[x > 0])
ranked = define("ranked(Tensor x) -> (Tensor, Tensor)", lambda x: tuple(x.sort(-1)))


class QuarticIntegral(torch.autograd.Function):
    """`x**4 / 4`, which falls back only in its backward pass."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**4 / 4

    @staticmethod
    def backward(context, grad):
        return grad * cube(*context.saved_tensors)
