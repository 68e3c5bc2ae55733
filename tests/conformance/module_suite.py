"""PyTorch's module_db: outputs, buffers and gradients, in training and in evaluation."""

import copy
import functools
import random

import torch
from comparison import DEVICE, compare, copy_to, declared_tolerance, gradients, tensors_in, widened
from torch.testing._internal.common_modules import module_db

import wholeop

MOST_SAMPLES = 12


def cases(dtypes):
    for info in module_db if torch.float32 in dtypes else ():
        for mode in ("train", "eval") if info.train_and_eval_differ else ("train",):
            yield info.name, torch.float32, mode, functools.partial(check, info, mode == "train")


def run(module, given, device, change=lambda tree: tree):
    module = copy.deepcopy(module).to(device)
    if change is widened:
        module.double()
    arguments, keywords = copy_to(change((given.args, given.kwargs)), device)
    outputs = module(*arguments, **keywords)
    leaves = [
        x for x in (*tensors_in((arguments, keywords)), *module.parameters()) if x.requires_grad
    ]
    return tensors_in(outputs), list(module.buffers()), gradients(outputs, leaves)


def check(info, training, limit):
    torch.manual_seed(0)
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
    )
    samples = [sample for sample in samples if sample.forward_input is not None]
    count = min(len(samples), limit, MOST_SAMPLES)
    for sample in random.Random(info.name).sample(samples, count):
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).float().train(training)
        if info.is_lazy:
            with torch.no_grad():
                module(*given.args, **given.kwargs)
        on_cpu = functools.partial(run, module, given, "cpu")
        actual = run(module, given, DEVICE)
        wholeop.sync()
        compare(actual, on_cpu(), on_cpu, declared_tolerance(info, torch.float32))
