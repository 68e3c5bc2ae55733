"""wholeop.export and wholeop.load, on a transformer."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import Trainer

import wholeop
from support import DEVICE, composites, interpreting, legalize, run_python
from wholeop._io import stablehlo_files
from wholeop.engine import mlir


def files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def export(trainer, path, **settings):
    wholeop.export(
        trainer.step,
        trainer.batch(),
        path,
        model=trainer.model,
        optimizer=trainer.optimizer,
        **settings,
    )


@pytest.mark.compiled
def test_a_loaded_step_trains_as_eager_does_with_kernels(exported):
    trainer, step = Trainer(), wholeop.load(exported)
    for seed, rate in enumerate([1e-2, 3e-3, 2e-2, None]):
        wholeop.reset_metrics()
        trainer.optimizer.param_groups[0]["lr"] = rate or 2e-2
        batch = trainer.batch(seed)
        torch.testing.assert_close(step(*batch, lr=rate), trainer.step(*batch))
    metrics = wholeop.metrics()
    assert metrics.compiles == 0
    for name in ("adamw", "rms_norm_backward", "rope", "swiglu", "scaled_dot_product_attention"):
        assert metrics.kernels[name] == metrics.composites[name] > 0

    state = step.state_dict()
    torch.testing.assert_close(
        {k: state[k] for k in trainer.model.state_dict()}, dict(trainer.model.state_dict())
    )
    for name, parameter in trainer.model.named_parameters():
        for key, value in trainer.optimizer.state[parameter].items():
            torch.testing.assert_close(state[f"optimizer.state.{name}.{key}"], value)

    expected = step(*batch)
    step.load_state_dict(state)
    assert step(*(x.to(DEVICE) for x in batch)).cpu() == expected


def test_the_module_is_whole_and_portable(exported):
    text = (exported / "step.mlir").read_text()
    legalize(text)
    assert (
        mlir.to_text((exported / "step.mlirbc").read_bytes(), generic=False, locations=True) == text
    )
    assert not re.search(r"[<x]f64>", text)
    manifest = json.loads((exported / "manifest.json").read_text())
    counts = {entry["name"]: entry["count"] for entry in manifest["composites"]}
    assert counts == {f"composite.{n}": composites(text).count(n) for n in composites(text)}
    assert counts["composite.adamw"] == len(list(Trainer().model.parameters()))


def test_the_module_has_no_op_twice_and_none_that_changes_nothing(exported):
    module = stablehlo_files.read((exported / "step.mlir").read_bytes(), "the step").parsed
    _, ops, _, types = module.main_ops()
    producers = {value: op for op in ops for value in op[5]}
    small = [op for op in ops if not op[1] and not re.search("barrier|dot_general|reduce", op[0])]
    keys = [repr([*op[:5], types[op[5][0]]]) for op in small]
    assert len(set(keys)) == len(keys)
    for name, _, _, _, operands, _ in small:
        sources = [producers[value] for value in operands if value in producers]
        if name in ("stablehlo.reshape", "stablehlo.transpose"):
            assert [source[0] for source in sources] != [name]
        if name == "stablehlo.multiply":
            behind = [producers.get(x[4][0]) for x in sources if x[0].endswith("broadcast_in_dim")]
            assert "1.000000e+00" not in repr(behind)


def test_a_loaded_step_gets_the_kernels_of_the_device(tmp_path):
    def kernels(step):
        wholeop.reset_metrics()
        step(*(x.repeat(4, 2).to(DEVICE) for x in trainer.batch())).item()
        return wholeop.metrics().kernels

    trainer = Trainer()
    batch = [x.repeat(4, 2) for x in trainer.batch()]
    wholeop.export(trainer.step, batch, tmp_path, model=trainer.model, optimizer=trainer.optimizer)
    trainer.model.to(DEVICE)
    with interpreting("never"):
        expected = kernels(trainer.step)
    assert expected["mm"] > 10
    assert kernels(wholeop.load(tmp_path)) == expected


def test_locations_pair_each_backward_composite_with_its_forward(exported):
    module = mlir.parse((exported / "step.mlir").read_text())
    ops = module.body.operations[0].body.blocks[0].operations
    form = r'loc\("(\w+)/([\w.]*)/(\w+#\d+)(?: of (\w+#\d+))?"\("(.*)":(\d+):0\)\)'
    found = {}
    for op in (op for op in ops if op.operation.name == "stablehlo.composite"):
        phase, path, label, forward, file, line = re.fullmatch(form, str(op.location)).groups()
        found[label] = phase, path, forward, file, line
    backward = {label: place for label, place in found.items() if "_backward#" in label}
    assert len(backward) >= 8
    for label, (phase, path, forward, file, line) in backward.items():
        assert label.replace("_dense", "").startswith(forward.split("#")[0] + "_backward")
        assert (phase, found[forward]) == ("backward", ("forward", path, None, file, line))
    assert len({place[2] for place in backward.values()}) == len(backward)

    places = {(phase, path, file) for phase, path, _, file, _ in found.values()}
    llama = "transformers/models/llama/modeling_llama.py"
    assert {("forward", "model.layers.0.mlp", llama), ("backward", "model.norm", llama)} <= places
    assert ("optimizer", "model.norm.weight", "tiny.py") in places


def test_the_manifest_describes_the_state_and_the_sample(exported):
    manifest = json.loads((exported / "manifest.json").read_text())
    state, sample = (load_file(exported / f"{name}.safetensors") for name in ("state", "sample"))
    roles = {entry["name"]: entry["role"] for entry in manifest["inputs"]}
    assert list(roles)[:2] == ["args.ids", "args.mask"]
    assert state.keys() == roles.keys() - {"args.ids", "args.mask"}
    assert "lm_head.weight" not in state
    assert manifest["inputs"][2]["aliases"] == ["lm_head.weight"]
    assert roles["optimizer.param_groups.0.lr"] == "learning_rate"
    assert roles["model.rotary_emb.inv_freq"] == "buffer"
    assert roles["rng_state"] == "rng"

    trainer = Trainer()
    torch.testing.assert_close(
        sample["results.loss"], trainer.step(sample["args.ids"], sample["args.mask"])
    )
    for name, parameter in trainer.model.named_parameters():
        torch.testing.assert_close(sample[f"results.{name}"], parameter.detach())


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_model_and_optimizer_are_left_as_they_were_and_training_resumes(device, tmp_path):
    trainer = Trainer()
    trainer.model.to(device)
    batch = [x.to(device) for x in trainer.batch()]
    trainer.step(*batch)
    trainer.model(batch[0], labels=batch[0]).loss.backward()
    parameters = list(trainer.model.parameters())

    def snapshot():
        held = [trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]]
        return copy.deepcopy(
            [
                *held,
                [p.grad for p in parameters],
                torch.get_rng_state(),
                torch.wholeop.get_rng_state(),
            ]
        )

    before, groups = snapshot(), copy.deepcopy(trainer.optimizer.state_dict()["param_groups"])
    export(trainer, tmp_path)
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)
    assert trainer.optimizer.state_dict()["param_groups"] == groups
    assert all(a is b for a, b in zip(parameters, trainer.model.parameters(), strict=True))

    trainer.optimizer.zero_grad()
    step = wholeop.load(tmp_path)
    for _ in range(2):
        torch.testing.assert_close(step(*batch), trainer.step(*batch))


def test_another_process_writes_the_same_bytes(exported, tmp_path):
    shutil.copy(Path(__file__).with_name("tiny.py"), tmp_path)
    script = (
        "import wholeop, torch, tiny; torch.wholeop.manual_seed(0); t = tiny.Trainer(); "
        "wholeop.export(t.step, t.batch(), 'out', model=t.model, optimizer=t.optimizer)"
    )
    result = run_python("-c", script, cwd=tmp_path, PYTHONHASHSEED="7")
    assert result.returncode == 0, result.stderr
    assert files(tmp_path / "out") == files(exported)


def test_guards_refuse_another_kind_of_batch_and_cost_no_state(exported):
    step, (ids, mask) = wholeop.load(exported), Trainer().batch()
    before = step.state_dict()
    with pytest.raises(IndexError, match="embedding: index 31 is out of range for a table of 31"):
        step(torch.full_like(ids, 31), mask)
    with pytest.raises(ValueError, match=r"args.ids must have the shape \[2, 6\].*not \[1, 6\]"):
        step(ids[:1], mask)
    with pytest.raises(ValueError, match=r"dtype int64, as in the export, not \[2, 6\] and int32"):
        step(ids.int(), mask)
    with pytest.raises(TypeError, match="must be a tuple of 2"):
        step(ids)
    torch.testing.assert_close(step.state_dict(), before, rtol=0, atol=0)


def test_an_older_target_version(tmp_path):
    export(Trainer(), tmp_path, target_version="1.0.0")
    assert b"StableHLO_v1.0.0" in (tmp_path / "step.mlirbc").read_bytes()[:32]
    torch.testing.assert_close(
        wholeop.load(tmp_path)(*Trainer().batch()), Trainer().step(*Trainer().batch())
    )
    for version in ("0.9.0", "99.0.0", "new"):
        with pytest.raises(ValueError, match="the target version must be"):
            export(Trainer(), tmp_path, target_version=version)
