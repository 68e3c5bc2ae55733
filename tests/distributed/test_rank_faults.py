"""A fault ends every other rank, with its cause. A rank that hung would outlast `jobs.PATIENCE`."""

import re
import signal

import jobs
import pytest
import torch
import torch.distributed.checkpoint as dcp

from support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
# Where a test gives this limit, something else must end the ranks.
NEVER = 10 * jobs.PATIENCE


def run(fault, folder, size=2, seconds=NEVER, absent=(), stalled=()):
    command = jobs.SCRIPTS / "faults.py", fault, seconds, size - len(absent)
    return jobs.run(size, *command, cwd=folder, absent=absent, stalled=stalled)


def assert_all_say(ended, cause):
    assert ended
    for status, errors in ended.values():
        assert status == 1, errors
        assert re.search(f"(RankError|wholeop ends rank).*{cause}", errors), errors


def assert_the_checkpoint_loads(folder):
    state = torch.nn.Linear(4, 2).to(DEVICE).state_dict()
    dcp.load(state, checkpoint_id=folder / "last")
    loaded = {name: tensor.cpu() for name, tensor in state.items()}
    torch.testing.assert_close(loaded, torch.load(folder / "state0.pt"), rtol=0, atol=0)


def test_a_killed_rank(tmp_path):
    ended = run("kill1", tmp_path, size=3)
    assert ended.pop(1).status == -signal.SIGKILL
    assert_all_say(ended, "another rank has ended or cannot be reached")
    assert_the_checkpoint_loads(tmp_path)


def test_a_killed_rank_that_holds_the_store(tmp_path):
    command = jobs.SCRIPTS / "faults.py", "kill0", NEVER, 2
    ended = jobs.run(2, *command, cwd=tmp_path, HOSTS_STORE="1")
    assert ended.pop(0).status == -signal.SIGKILL
    assert_all_say(ended, "(another rank has ended|the store is gone)")


@pytest.mark.in_turns
def test_a_killed_rank_of_a_mesh(tmp_path):
    ended = run("mesh_kill1", tmp_path)
    assert ended.pop(1).status == -signal.SIGKILL
    assert_all_say(ended, "another rank has ended or cannot be reached")


@pytest.mark.in_turns
def test_a_stalled_rank(tmp_path):
    ended = run("stop1", tmp_path, seconds=10, stalled=[1])
    assert_all_say(ended, "for over 10 s, the timeout of init_process_group")
    assert_the_checkpoint_loads(tmp_path)


def test_a_rank_that_never_joins(tmp_path):
    ended = run("none", tmp_path, size=3, seconds=2, absent=[1])
    assert_all_say(ended, "rank 1 did not join within 2 s")


def test_ranks_that_record_different_collectives(tmp_path):
    ended = run("differ1", tmp_path)
    assert_all_say(ended, r"the ranks differ in collective number \d+")
    assert_all_say(
        ended, r"rank 1 at \S*faults.py:\d+ has broadcast from rank 0 of 10 torch.float32"
    )
    assert_the_checkpoint_loads(tmp_path)


def test_a_mesh_whose_processes_start_from_different_weights(tmp_path):
    assert_all_say(run("seeds", tmp_path), "each must start from the same seed")


def test_a_mesh_whose_processes_come_to_differ_in_a_batch(tmp_path):
    assert_all_say(run("batches", tmp_path), "pass the same whole tensors")
    assert (tmp_path / "state0.pt").exists()
