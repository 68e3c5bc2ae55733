"""Jobs of several processes. Starting one is slow, so each runs all the checks of a module."""

import jobs
import pytest
import small_models
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import wholeop
from support import DEVICE

pytestmark = pytest.mark.compiled


def assert_none(failures):
    assert not any(failures.values()), "\n".join(
        f"{name}:\n{text}" for name, text in failures.items() if text
    )


def test_collectives(tmp_path):
    assert_none(jobs.failures_of("three_ranks", 3, tmp_path))


@pytest.mark.in_turns
def test_ranks_that_read_a_sharded_tensor_alone(tmp_path):
    assert_none(jobs.failures_of("lone_reads", 3, tmp_path, GLOO_SOCKET_IFNAME="lo"))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.in_turns
def test_training_and_resuming_on_fewer_ranks(tmp_path):
    # A group of PyTorch's Gloo would otherwise listen at the host's name.
    variables = {"WHOLEOP_HOST_DEVICES": "2", "GLOO_SOCKET_IFNAME": "lo"}
    assert_none(jobs.failures_of("two_ranks", 2, tmp_path, **variables))

    assert len(list((tmp_path / "saved").glob("*.distcp"))) == 2
    model = small_models.llama().to(DEVICE)
    place = small_models.shard(model, wholeop.Mesh({"fully": 2}))
    optimizer = small_models.optimizer_for(model)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path / "saved")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    losses = small_models.train(model, optimizer, small_models.batches(6)[4:], place)
    small_models.assert_like_eager(model, losses, count=6)
