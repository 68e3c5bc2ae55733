"""PyTorch's torchrun, with its store on loopback. Left alone, that listens on every interface."""

import sys

from torch.distributed import run

from wholeop._distributed import launching

with launching.loopback_store() as meeting:
    address = [f"--master-addr={meeting['MASTER_ADDR']}", f"--master-port={meeting['MASTER_PORT']}"]
    run.main([*address, f"--local-addr={meeting['MASTER_ADDR']}", *sys.argv[1:]])
