"""Training on several host devices of one process."""

import pytest
import small_models
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import wholeop
from support import DEVICE, composites

KERNELS = [
    f"{name}{twin}"
    for name in ("rms_norm", "rope", "swiglu", "scaled_dot_product_attention")
    for twin in ("", "_backward")
] + ["adamw", "mm", "embedding_backward"]


def sharded(shape):
    model = small_models.llama().to(DEVICE)
    place = small_models.shard(model, wholeop.Mesh(shape)) if shape else lambda ids: ids
    return model, small_models.optimizer_for(model), place


@pytest.mark.compiled
@pytest.mark.parametrize(
    "shape", [{"data": 4}, {"model": 2}, {"fully": 4}, {"fully": 2, "model": 2}], ids=str
)
def test_it_trains_as_eager_with_kernels_on_shards(shape, compiled):
    model, optimizer, place = sharded(shape)
    data = small_models.batches()
    losses = small_models.train(model, optimizer, data[:3], place)
    step = compiled[-1]
    wholeop.reset_metrics()
    losses += small_models.train(model, optimizer, data[3:], place)
    metrics = wholeop.metrics()
    assert metrics.compiles == 0
    for name in KERNELS:
        assert metrics.kernels[name] > 0
        assert metrics.kernels[name] == metrics.composites.get(name, metrics.kernels[name])
    assert step.count("custom-call") >= len(KERNELS)
    assert step.count("all-reduce") > 0
    if "fully" not in shape:
        assert step.count("all-gather") == 0
    small_models.assert_like_eager(model, losses)


@pytest.mark.parametrize("shape", [{"model": 2}, {"fully": 2, "model": 2}], ids=str)
def test_the_first_step_has_the_program_of_the_later_ones(shape):
    model, optimizer, place = sharded(shape)
    data = small_models.batches(3)
    small_models.train(model, optimizer, data[:1], place)
    wholeop.reset_metrics()
    small_models.train(model, optimizer, data[1:], place)
    assert wholeop.metrics().compiles + wholeop.metrics().cache_hits == 0
    for parameter in model.parameters():
        assert wholeop.spec_of(optimizer.state[parameter]["exp_avg"]) == wholeop.spec_of(parameter)


def test_fully_sharded_state_is_split_evenly():
    model, optimizer, place = sharded({"fully": 4})
    small_models.train(model, optimizer, small_models.batches(1), place)
    for parameter in model.parameters():
        state = optimizer.state[parameter]
        for tensor in (parameter, state["exp_avg"], state["exp_avg_sq"]):
            assert wholeop.spec_of(tensor)[0] == "fully"
            assert [4 * part.data.numel() for part in wholeop.shards(tensor)] == [
                tensor.numel()
            ] * 4


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    data = small_models.batches(4)
    model, optimizer, place = sharded({"fully": 4})
    small_models.train(model, optimizer, data[:2], place)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    written = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert len(written["m.lm_head.weight"].chunks) == 4

    model, optimizer, place = sharded({"model": 2})
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert wholeop.spec_of(model.model.layers[0].mlp.down_proj.weight) == (None, "model")
    losses = small_models.train(model, optimizer, data[2:], place)
    small_models.assert_like_eager(model, losses, count=4)


def test_an_export_keeps_shardings_and_composites(tmp_path):
    model, optimizer, place = sharded({"data": 2, "model": 2})

    def step(ids):
        optimizer.zero_grad()
        loss = model(input_ids=place(ids), labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss

    data = small_models.batches(3)
    wholeop.export(step, (data[0],), tmp_path / "out", model=model, optimizer=optimizer)
    text = (tmp_path / "out/step.mlir").read_text()
    assert 'sdy.mesh @mesh = <["data"=2, "model"=2]>' in text
    arguments = text[text.index("@main(") :].split(") -> (")[0]
    assert arguments.count('<@mesh, [{"data"}, {}]>') == 1
    # Five weights, each with its two moments.
    assert arguments.count('<@mesh, [{"model"}, {}]>') == 15
    assert {"rms_norm_backward", "swiglu", "adamw"} <= set(composites(text))
    loaded = wholeop.load(tmp_path / "out")
    losses = [loaded(ids).item() for ids in data]
    torch.testing.assert_close(losses, small_models.eager(3)[0], atol=1e-5, rtol=0)
