"""Calls that between them reach every entry of the catalogue."""

import importlib
import pkgutil

import cases
import torch

from support import sample


def gathered(table):
    found = {}
    for family in pkgutil.iter_modules(cases.__path__):
        for name, case in getattr(importlib.import_module(f"cases.{family.name}"), table).items():
            assert name not in found, f"two cases are named {name}"
            found[name] = case
    return found


DIFFERENTIABLE = gathered("DIFFERENTIABLE")
CASES = DIFFERENTIABLE | gathered("FORWARD")


def prepare(name, dtype=torch.float32):
    function, *inputs = CASES[name]
    tensors = [sample(*given) if isinstance(given, tuple) else given for given in inputs]
    return function, [x.to(dtype) if x.is_floating_point() else x for x in tensors]
