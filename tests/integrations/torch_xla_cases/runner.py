"""Runs the cases that it is given, each as `module.function`, and writes failures.json."""

import importlib
import json
import sys
import traceback
import warnings
from pathlib import Path

import torch

import wholeop

sys.path.append(str(Path(__file__).parents[2]))
EARLY = torch.device("xla:0")
with torch.device("meta"):  # The stand-in outlasts the block that it is imported in.
    import torch_xla

failures = {}
for case in sys.argv[1:]:
    module, name = case.split(".")
    torch.manual_seed(0)
    wholeop.reset_metrics()
    try:
        with wholeop.options(strict=True), warnings.catch_warnings():
            warnings.filterwarnings("error", "the ops marked as")
            getattr(importlib.import_module(module), name)()
            torch_xla.sync()
        failures[case] = None
    except BaseException:  # pytest's own failures are not Exceptions.
        failures[case] = traceback.format_exc()
Path("failures.json").write_text(json.dumps(failures))
