"""PyTorch's op_db: values, gradients, variants, non-contiguous inputs, large plans and errors."""

import contextlib
import functools
import math
import random

import torch
from comparison import DEVICE, Mismatch, compare, copy_to, declared_tolerance, gradients, tensors_in
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import (
    BinaryUfuncInfo,
    ReductionOpInfo,
    SampleInput,
    UnaryUfuncInfo,
)
from torch.utils import _pytree as pytree

import wholeop
from wholeop import _native

# Samples whose work goes into one program.
BATCH = 24
FEW = 4
OF_ANY_VALUES = UnaryUfuncInfo | BinaryUfuncInfo | ReductionOpInfo
MAGNITUDES = [0.0, 1e-20, 1e-3, 0.5, 1.0, 2.0, 3.5, 20.0, 100.0, math.inf]
EXTREMES = torch.tensor([math.nan, *MAGNITUDES, *(-x for x in MAGNITUDES)])


def cases(dtypes):
    for op in op_db:
        for dtype in dtypes:
            if dtype not in op.supported_dtypes("cpu"):
                continue
            checks = [forward]
            if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu"):
                checks.append(backward)
            if dtype == torch.float32:
                checks += [noncontiguous, large]
                checks += [variants] if op.inplace_variant or op.supports_out else []
                checks += [extremes] if isinstance(op, OF_ANY_VALUES) else []
                checks += [errors] if op.error_inputs_func else []
            for check in checks:
                yield op.full_name, dtype, check.__name__, functools.partial(check, op, dtype)


def samples_of(op, dtype, limit, requires_grad=False):
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=requires_grad))
    if limit is not None and len(samples) > limit:
        samples = random.Random(op.full_name).sample(samples, limit)
    return samples


def arguments(op, sample, device, change=lambda tree: tree):
    given = change((sample.input, sample.args, sample.kwargs))
    first, rest, keywords = copy_to(given, device)
    if op.name == "tensor_split":  # PyTorch wants its indices on the CPU, for any device.
        rest = given[1]
    return first, rest, keywords


def check_all(op, dtype, samples, function, is_optional=False):
    """`function(sample, first, rest, keywords)` must give the same on the device as on the CPU."""
    declared = declared_tolerance(op, dtype)

    def on_cpu(sample, change=lambda tree: tree):
        return function(sample, *arguments(op, sample, "cpu", change))

    compared = 0
    for start in range(0, len(samples), BATCH):
        batch = []
        for sample in samples[start : start + BATCH]:
            try:
                expected = on_cpu(sample)
            except Exception:  # Eager has no answer, so there is nothing to compare with.
                continue
            batch.append((sample, expected, function(sample, *arguments(op, sample, DEVICE))))
        wholeop.sync()
        compared += len(batch)
        for sample, expected, actual in batch:
            again = functools.partial(on_cpu, sample)
            try:
                compare(actual, expected, again, declared, not op.has_nondeterministic_output)
            except Mismatch as mismatch:
                raise Mismatch(mismatch.status, f"{mismatch} for {sample.summary()}") from None
    if not compared and not is_optional:
        raise Mismatch("error", "eager runs none of its samples")


def pointed_at(op, sample, indices):
    place = 0 if op.name == "mode" else 1
    dim = sample.kwargs.get("dim", sample.args[place] if len(sample.args) > place else -1)
    x, indices = sample.input.detach(), indices.cpu()
    return x.gather(dim, indices if indices.dim() == x.dim() else indices.unsqueeze(dim))


def unique_part(op, sample, result):
    """Without the order of ties, and the signs of singular vectors and eigenvectors."""
    if op.name in ("topk", "kthvalue", "mode") and sample.input.numel():
        return result[0], pointed_at(op, sample, result[1])
    is_ambiguous = "svd" in op.name or "eig" in op.name or "pca" in op.name
    return sample.output_process_fn_grad(result) if is_ambiguous else result


def values(op, sample, first, rest, keywords):
    return unique_part(op, sample, op(first, *rest, **keywords))


def forward(op, dtype, limit):
    check_all(op, dtype, samples_of(op, dtype, limit), functools.partial(values, op))


def backward(op, dtype, limit):
    def function(sample, first, rest, keywords):
        leaves = [x for x in tensors_in((first, rest, keywords)) if x.requires_grad]
        return gradients(sample.output_process_fn_grad(op(first, *rest, **keywords)), leaves)

    check_all(op, dtype, samples_of(op, dtype, limit, requires_grad=True), function)


def is_dense(sample):
    return all(x.layout == torch.strided for x in tensors_in((sample.input, sample.args)))


def noncontiguous(op, dtype, limit):
    samples = [
        sample.noncontiguous() if is_dense(sample) else sample
        for sample in samples_of(op, dtype, FEW)
    ]
    # A few views need the strides that they were given.
    check_all(op, dtype, samples, functools.partial(values, op), is_optional=True)


def extremes(op, dtype, limit):
    """NaN, infinities, signed zeros, poles and the ends of domains, alone and in pairs."""
    pairs = torch.cartesian_prod(EXTREMES, EXTREMES)
    first = samples_of(op, dtype, None)[0]
    if isinstance(op, ReductionOpInfo):
        keywords = {key: value for key, value in first.kwargs.items() if key != "mask"}
        sample = SampleInput(pairs, args=first.args, kwargs=keywords | {"dim": 1})
    elif isinstance(op, BinaryUfuncInfo):
        sample = SampleInput(pairs[:, 0], args=(pairs[:, 1],), kwargs=first.kwargs)
    elif op.name in ("byte", "char", "short", "int", "long"):
        # For NaN and infinity, eager's integers depend on the processor.
        sample = SampleInput(EXTREMES[EXTREMES.isfinite()])
    else:
        sample = SampleInput(EXTREMES, args=first.args, kwargs=first.kwargs)
    check_all(op, dtype, [sample], functools.partial(values, op), is_optional=True)


def variants(op, dtype, limit):
    def in_place(sample, first, rest, keywords):
        assert op.inplace_variant(first, *rest, **keywords) is first, "it gives another tensor"
        return first

    def into_out(sample, first, rest, keywords):
        plain = op(first, *rest, **keywords)
        is_many = isinstance(plain, tuple | list)
        out = tuple(y.new_empty(0) for y in plain) if is_many else plain.new_empty(0)
        result = op(first, *rest, **keywords, out=out)
        if result is not None:
            assert all(a is b for a, b in zip(tensors_in(result), tensors_in(out), strict=True))
        return unique_part(op, sample, out)

    samples = samples_of(op, dtype, FEW)
    # Eager refuses these for some samples, such as those that broadcast their input.
    if op.inplace_variant:
        check_all(op, dtype, samples, in_place, is_optional=True)
    if op.supports_out:
        check_all(op, dtype, samples, into_out, is_optional=True)


@contextlib.contextmanager
def planned_as_large():
    limit = _native.set_trial_limit(-1)
    try:
        yield
    finally:
        _native.set_trial_limit(limit)


def large(op, dtype, limit):
    """Large tensors are planned another way. Where the types agree, so does the program."""

    def reversed_strides(x):
        return x.permute(order := tuple(range(x.dim()))[::-1]).contiguous().permute(order)

    def channels_last(x):
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x

    def layouts(sample, arrange):
        def change(tree):
            def one(x):
                return arrange(x.detach()).requires_grad_(x.requires_grad)

            return pytree.tree_map_only(torch.Tensor, one, tree) if arrange else tree

        first, rest, keywords = arguments(op, sample, DEVICE, change)
        results = op(first, *rest, **keywords)
        leaves = [x for x in tensors_in((first, rest, keywords)) if x.requires_grad]
        found = tensors_in([results, gradients(sample.output_process_fn_grad(results), leaves)])
        return [
            (
                y.dtype,
                [
                    (n, step) if n > 1 and y.numel() else n
                    for n, step in zip(y.shape, y.stride(), strict=True)
                ],
            )
            for y in found
        ]

    is_differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for sample in samples_of(op, dtype, min(limit, 3 * FEW), is_differentiable):
        for arrange in (None, reversed_strides, channels_last) if is_dense(sample) else ():
            try:
                expected = layouts(sample, arrange)
            except (RuntimeError, IndexError):  # The other checks judge the small plan.
                continue
            with planned_as_large():
                found = layouts(sample, arrange)
            if found != expected:
                raise Mismatch("wrong", f"{found}, not {expected}, for {sample.summary()}")


def raised(op, sample, device):
    try:
        first, rest, keywords = arguments(op, sample, device)
        for result in tensors_in(op(first, *rest, **keywords)):
            result.cpu()
    except Exception as error:
        return error
    return None


def errors(op, dtype, limit):
    torch.manual_seed(0)
    for case in op.error_inputs("cpu"):
        expected = raised(op, case.sample_input, "cpu")
        if expected is None:
            continue
        for size, planning in (("small", contextlib.nullcontext), ("large", planned_as_large)):
            with planning():
                found = raised(op, case.sample_input, DEVICE)
            if not isinstance(found, type(expected)):
                message = f"as {size}, gave {found!r:.150} where eager raises {expected!r:.200}"
                raise Mismatch("wrong" if found is None else "error", message)
