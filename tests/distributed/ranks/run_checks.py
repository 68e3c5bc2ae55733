"""One rank: runs the checks of a module, and writes down how each has failed."""

import datetime
import importlib
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import wholeop

module = importlib.import_module(sys.argv[1])
EARLY = torch.arange(3.0).to("wholeop") + 1
dist.init_process_group("wholeop", timeout=datetime.timedelta(seconds=120))
assert EARLY.tolist() == [1, 2, 3]
failures = {}
for name in sys.argv[2:]:
    torch.manual_seed(0)
    wholeop.reset_metrics()
    try:
        with wholeop.options(strict=True):
            getattr(module, name)(dist.get_rank(), dist.get_world_size())
        failures[name] = ""
    except BaseException:  # pytest's own failures are not Exceptions.
        failures[name] = traceback.format_exc()
Path(f"failures{dist.get_rank()}.json").write_text(json.dumps(failures))
dist.destroy_process_group()
