"""A device tensor that goes to another process arrives, or its error does. Nothing waits on."""

import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from support import DEVICE, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
FORK = multiprocessing.get_context("fork")
PATIENCE = 120
ROWS = torch.arange(8.0).view(4, 2)


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return map(self.make, range(4))


@pytest.fixture
def rows():
    return ROWS.to(DEVICE)


def loader(data, **settings):
    settings = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": FORK} | settings
    return DataLoader(data, timeout=PATIENCE, **settings)


LOADERS = {
    "held": lambda rows: loader(TensorDataset(rows)),
    "pending": lambda rows: loader(TensorDataset(rows * 2), batch_size=None),
    "pinned": lambda rows: loader(TensorDataset(rows), pin_memory=True),
    "persistent": lambda rows: loader(TensorDataset(rows), persistent_workers=True),
    "moved": lambda _: loader(ROWS, collate_fn=lambda batch: default_collate(batch).to(DEVICE)),
    "made": lambda _: loader(Stream(lambda i: torch.full((2,), i, device=DEVICE))),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_forked_worker_gives_its_error_for_each_batch(name, rows):
    batches = LOADERS[name](rows)
    for _ in range(2):
        epoch = iter(batches)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"(?s)worker process 0.*forked child.*'spawn'"):
                next(epoch)


def test_a_forked_worker_on_the_cpu_gives_batches_beside_the_device(rows):
    batches = loader(Stream(lambda i: {"x": ROWS[i], "i": i}), persistent_workers=True)
    for _ in range(2):
        assert torch.equal(torch.cat([batch["x"] for batch in batches]), rows.cpu())


def test_a_queue_gives_its_receiver_the_error_of_a_sender_that_has_ended(rows):
    queue = FORK.Queue()
    child = FORK.Process(target=lambda: [queue.put(each) for each in (rows, "next")])
    child.start()
    with pytest.raises(RuntimeError, match="forked child"):
        queue.get(timeout=PATIENCE)
    assert queue.get(timeout=PATIENCE) == "next"
    child.join()


def test_a_forked_pool_gets_its_tasks_on_the_cpu(rows):
    with FORK.Pool(1) as pool:
        task = pool.map_async(torch.Tensor.tolist, [rows, rows + 1])
        assert task.get(PATIENCE) == [ROWS.tolist(), (ROWS + 1).tolist()]


SCRIPT = """
import torch
from torch.utils.data import DataLoader

class Rows:
    def __init__(self, rows):
        self.rows = rows
    def __len__(self):
        return 3
    def __getitem__(self, i):
        return self.rows.to("wholeop")[(torch.ones(1, device="wholeop") * (0, 9, 1)[i]).long()]

def show(batches):
    epoch = iter(batches)
    for _ in range(3):
        try:
            batch = next(epoch)
            print(batch.device.type, batch.tolist())
        except IndexError:
            print("refused")

if __name__ == "__main__":
    import wholeop
    rows, settings = torch.tensor([5, 7]), {"num_workers": 1, "timeout": 300}
    show(DataLoader(Rows(rows), multiprocessing_context="fork", **settings))
    show(DataLoader(Rows(rows.to("wholeop")), multiprocessing_context="spawn", **settings))
"""


def test_workers_that_can_use_the_device_give_batches_and_lose_only_a_bad_one(tmp_path):
    """Those that are spawned, and those that are forked before the device is used."""
    (tmp_path / "script.py").write_text(SCRIPT)
    result = run_python(tmp_path / "script.py")
    assert result.stdout == "wholeop [[5]]\nrefused\nwholeop [[7]]\n" * 2, result.stderr


def test_a_child_forked_after_eagers_threads_runs_what_eager_runs_on_one():
    script = """
import os, signal, torch, wholeop
torch.set_num_threads(2)
torch.ones(1 << 20).add_(1)
if os.fork() == 0:
    signal.alarm(60)
    x = torch.ones(30_000).to("wholeop")
    os._exit(int((x * 2 + 1 - x * 3 + x).cpu()[-1]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python("-c", script).stdout.split() == ["1"]
