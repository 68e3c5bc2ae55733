"""Saving, loading, copying and showing tensors and their storages."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from torch import nn

import wholeop
from support import DEVICE, INF, NAN, run_python, sample
from wholeop.engine import xla


@pytest.fixture(autouse=True)
def strict():
    with wholeop.options(strict=True):
        yield


def assortment(device):
    """Some of these are still pending, and some share a storage."""
    base = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1).to(device) * 2
    return {
        "base": base,
        "row": base[1],
        "strided": base[::2, :, 1:],
        "expanded": base[0, 0].expand(2, 3),
        "parameter": nn.Parameter(torch.tensor([1.5, -INF]).to(device, torch.bfloat16)),
        "mask": base > 9,
        "count": torch.tensor(2**40).to(device),
        "complex": torch.tensor([1 + 2j]).to(device),
        "empty": torch.empty(0, 3, device=device),
    }


def assert_is_assortment(found, device):
    expected = assortment("cpu")
    for name, tensor in found.items():
        wanted = expected[name]
        assert (type(tensor), tensor.device.type) == (type(wanted), device)
        assert (tensor.stride(), tensor.requires_grad) == (wanted.stride(), wanted.requires_grad)
    torch.testing.assert_close(found, expected, check_device=False, rtol=0, atol=0)


def assert_views_share(found):
    found["base"].fill_(7)
    assert all(found[name].cpu().eq(7).all() for name in ("row", "strided", "expanded"))


@pytest.mark.parametrize("place", [None, "cpu", DEVICE])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_keeps_values_strides_and_sharing(tmp_path, zipped, place):
    source = assortment("cpu" if place == DEVICE else DEVICE)
    torch.save(source, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    for mmap in {False, zipped}:
        # Later releases of torch take weights_only for zipped files alone.
        loaded = torch.load(tmp_path / "file", map_location=place, mmap=mmap, weights_only=zipped)
        assert_is_assortment(loaded, place or DEVICE)
        assert_views_share(loaded)


def test_files_load_where_wholeop_is_not_installed(tmp_path):
    torch.save(assortment("cpu"), tmp_path / "expected")
    torch.save(assortment(DEVICE), tmp_path / "zip")
    torch.save(assortment(DEVICE), tmp_path / "legacy", _use_new_zipfile_serialization=False)
    script = """
import sys
sys.modules["wholeop"] = None
import torch
for name, mmap in [("zip", False), ("zip", True), ("legacy", False)]:
    for weights_only in {name == "zip", False}:
        found = torch.load(name, map_location="cpu", mmap=mmap, weights_only=weights_only)
        assert all(torch.equal(found[key], x) for key, x in torch.load("expected").items())
        assert found["row"].untyped_storage() is found["base"].untyped_storage()
"""
    result = run_python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_deepcopy_keeps_sharing_within_the_copy_alone():
    source = assortment(DEVICE)
    twin = copy.deepcopy(source)
    assert wholeop.metrics().executions == 0
    assert_is_assortment(twin, DEVICE)
    assert_views_share(twin)
    assert_is_assortment(source, DEVICE)


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps], ids=["pickle", "queue"])
def test_pickling_copies(dumps):
    source = assortment(DEVICE)
    twin = pickle.loads(dumps(source))
    assert_is_assortment(twin, DEVICE)
    twin["base"].zero_()
    assert_is_assortment(source, DEVICE)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_storage_is_not_left_as_bytes(duplicate):
    assert "bitcast" not in wholeop.stablehlo(duplicate(sample(3, 4).T.to(DEVICE)) + 1)


def test_a_model_and_its_optimizer_are_copied_together():
    model = nn.Linear(3, 2).to(DEVICE)
    pairs = [(model, torch.optim.AdamW(model.parameters()))]

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3, device=DEVICE)).square().sum().backward()
        optimizer.step()
        return model.weight.tolist()

    step(*pairs[0])
    pairs += [copy.deepcopy(pairs[0]), pickle.loads(pickle.dumps(pairs[0]))]
    first, *others = (step(*pair) for pair in pairs)
    assert others == [first, first]


def test_safetensors(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    moved = copy.deepcopy(model).to(DEVICE)
    safetensors.torch.save_model(moved, tmp_path / "file")
    nn.init.zeros_(moved[0].weight)
    safetensors.torch.load_model(moved, tmp_path / "file")
    torch.testing.assert_close(moved.state_dict(), model.state_dict(), check_device=False)


def test_storage_methods():
    def run(device):
        x = torch.tensor([1, 258, -3], dtype=torch.int16).to(device) + 1
        storage = x.untyped_storage()
        seen = [storage.tolist(), storage[2], storage.cpu().tolist(), storage.nbytes()]
        twin = storage.clone()
        storage[0] = 9
        storage.byteswap(torch.int16)
        seen += [x.tolist(), twin.tolist(), twin.new().nbytes(), twin.fill_(5).tolist()]
        storage.resize_(8)
        seen += [x.tolist(), twin.resize_(2).tolist(), torch._lazy_clone(x).tolist()]
        return [*seen, storage.to(device="cpu", non_blocking=True).tolist()[:6]]

    assert run(DEVICE) == run("cpu")


def test_a_storage_that_was_freed_raises_and_can_be_filled_again():
    x = torch.ones(4, device=DEVICE)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="its storage has 0"):
        x + 1
    x.untyped_storage().resize_(16)
    assert x.fill_(2).tolist() == [2] * 4


def test_a_storage_stays_out_of_shared_memory():
    x = torch.ones(2, device=DEVICE).share_memory_()
    with pytest.raises(RuntimeError, match="shared memory"):
        x.untyped_storage()._share_fd_cpu_()
    assert x.tolist() == [1, 1]


SHOWN = {
    "summarized": lambda: sample(40, 50).T,
    "special": lambda: torch.tensor([NAN, -INF, 1e-9, 3e8]),
    "scalar": lambda: torch.tensor(2.5, dtype=torch.float64),
    "half": lambda: sample(2, 3, dtype=torch.bfloat16),
    "bool": lambda: sample(5, dtype=torch.bool),
    "complex": lambda: torch.tensor([1 + 2j, -3j]),
}


def in_xla(x):
    """An upload stays in host memory until XLA needs it, and is read there without Python."""
    moved = x.to(DEVICE)
    wholeop._native.read_shards(moved._cdata, id)
    return moved


@pytest.mark.parametrize("name", SHOWN)
def test_showing_reads_the_device_once(name, monkeypatch):
    x = SHOWN[name]()
    moved = in_xla(x)
    reads = []
    download = xla.Engine.download
    monkeypatch.setattr(xla.Engine, "download", lambda *a: reads.append(download(*a)))
    for show in (repr, str, format, lambda x: repr(x.tolist())):
        reads.clear()
        text = "".join(show(moved).split()).replace(",device='wholeop:0'", "")
        assert text == "".join(show(x).split())
        assert len(reads) == 1
    assert wholeop.metrics().executions == 0


@pytest.mark.parametrize("zipped", [True, False])
def test_a_save_that_cannot_read_a_tensor_leaves_the_file_as_it_was(tmp_path, zipped, monkeypatch):
    def save(state, name):
        torch.save(state, tmp_path / name, _use_new_zipfile_serialization=zipped)

    def fail(*_):
        raise KeyboardInterrupt

    x = in_xla(torch.ones(2))
    (tmp_path / "link").symlink_to("last.pt")
    save(x, "last.pt")
    (tmp_path / "last.pt").chmod(0o640)
    with (tmp_path / "last.pt").open("rb") as opened:
        save(x + 1, "link")
        assert torch.load(opened, weights_only=zipped).tolist() == [2, 2]
    with monkeypatch.context() as patch:
        patch.setattr(xla.Engine, "download", fail)
        for name in ("last.pt", "new.pt"):
            with pytest.raises(KeyboardInterrupt):
                save(x, name)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["last.pt", "link"]
    assert (tmp_path / "last.pt").stat().st_mode & 0o777 == 0o640
    assert torch.load(tmp_path / "last.pt", weights_only=zipped).tolist() == [2, 2]
