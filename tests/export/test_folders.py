"""Folders that are damaged, newer, or in the way."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import wholeop
from wholeop._export import folder
from wholeop._io import stablehlo_files

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(FORMATS / "1", tmp_path / "export"))


def edit_manifest(path, change):
    manifest = json.loads((path / folder.MANIFEST).read_text())
    change(manifest)
    (path / folder.MANIFEST).write_text(json.dumps(manifest))


def accept(path, name):
    """As if the file had been exported so."""
    edit_manifest(path, lambda m: m["files"].update({name: folder.fingerprint(path / name)}))


@pytest.mark.parametrize("version", range(1, folder.FORMAT_VERSION + 1))
def test_an_export_of_each_format_version_gives_its_sample(version):
    step = wholeop.load(FORMATS / str(version))
    sample = load_file(FORMATS / str(version) / "sample.safetensors")
    assert step.manifest["format_version"] == version
    results = {"loss": step(sample["args.ids"], sample["args.target"])} | step.state_dict()
    expected = {name[8:]: x for name, x in sample.items() if name.startswith("results.")}
    assert not expected.pop("guards")[::2].any()
    torch.testing.assert_close({name: results[name] for name in expected}, expected)
    if "update" in step.manifest.get("other_programs", ()):
        step.update()
        sample = load_file(FORMATS / str(version) / "update.sample.safetensors")
        expected = {name[8:]: x for name, x in sample.items() if name.startswith("results.")}
        torch.testing.assert_close({name: step.state_dict()[name] for name in expected}, expected)


@pytest.mark.parametrize("name", sorted(file.name for file in (FORMATS / "1").iterdir()))
@pytest.mark.parametrize("fault", ["truncated", "missing", "changed"])
def test_a_damaged_file_is_named(copy, name, fault):
    data = (copy / name).read_bytes()
    (copy / name).unlink()
    if fault != "missing":
        (copy / name).write_bytes(
            data[: len(data) // 2] if fault == "truncated" else b"?" + data[1:]
        )
    causes = {"missing": "missing|No such file", "changed": "does not match the checksum|not JSON"}
    with pytest.raises(wholeop.ExportError, match=f"{name}: .*({causes.get(fault, fault)})"):
        wholeop.load(copy)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(format_version=99), "format version 99, which is newer.*Upgrade"),
        (lambda m: m.update(format="other"), "not the manifest of a wholeop export"),
        (lambda m: m.pop("inputs"), "it lacks 'inputs'"),
        (lambda m: m.update(results=7), "a field has the wrong form"),
        (lambda m: m["inputs"].pop(), r"does not match step.mlirbc: it lists \d+ inputs"),
        (lambda m: m["inputs"][0].update(shape=[9]), "args.ids is int64"),
        (lambda m: m["results"][1].update(replaces=0), "cannot replace args.ids"),
        (lambda m: m["results"][1].pop("replaces"), "replaces no input"),
        (lambda m: m["guards"].pop(), "another number of guards"),
        (lambda m: m["arguments"]["tuple"].reverse(), "its arguments are others"),
    ],
)
def test_a_manifest_that_does_not_fit(copy, change, cause):
    edit_manifest(copy, change)
    with pytest.raises(wholeop.ExportError, match=f"manifest.json: .*{cause}"):
        wholeop.load(copy)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m["other_programs"].update({"../x": {}}), "an export has no file named '../x"),
        (lambda m: m["other_programs"]["update"]["inputs"].pop(), "does not match update.mlirbc"),
        (lambda m: m["files"].pop("step_1.mlirbc"), "it lacks 'step_1.mlirbc'"),
    ],
)
def test_other_programs_that_do_not_fit(tmp_path, change, cause):
    path = Path(shutil.copytree(FORMATS / "2", tmp_path / "export"))
    edit_manifest(path, change)
    with pytest.raises(wholeop.ExportError, match=f"manifest.json: .*{cause}"):
        wholeop.load(path)


def test_state_of_another_shape(copy):
    save_file(load_file(copy / folder.STATE) | {"rng_state": torch.ones(3)}, copy / folder.STATE)
    accept(copy, folder.STATE)
    with pytest.raises(wholeop.ExportError, match=r"state.safetensors: it has no rng_state of the"):
        wholeop.load(copy)


def test_a_module_cannot_call_into_the_process(copy):
    module = stablehlo_files.read((copy / "step.mlirbc").read_bytes(), "step")
    module.parsed.select_kernels({"gelu"}, "cpu")
    (copy / "step.mlirbc").write_bytes(module.artifact("1.5.0"))
    accept(copy, "step.mlirbc")
    with pytest.raises(wholeop.ExportError, match=r"it has stablehlo\.custom_call"):
        wholeop.load(copy)


def test_text_files_as_windows_saves_them(copy):
    for name, start in ((folder.MANIFEST, b"\xef\xbb\xbf"), ("step.mlir", b"")):
        (copy / name).write_bytes(start + (copy / name).read_bytes().replace(b"\n", b"\r\n"))
    assert wholeop.load(copy).manifest["format"] == folder.FORMAT


def test_an_export_replaces_an_earlier_one_whole_or_not_at_all(copy, monkeypatch):
    before = {file.name: file.read_bytes() for file in copy.iterdir()}

    def fail(file):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(folder, "fingerprint", fail)
        with pytest.raises(OSError, match="No space"):
            wholeop.export(torch.sin, torch.zeros(2), copy)
    assert {file.name: file.read_bytes() for file in copy.iterdir()} == before

    wholeop.export(torch.cos, torch.zeros(2), copy)
    assert wholeop.load(copy)(torch.zeros(2)).tolist() == [1, 1]
    assert list(copy.parent.iterdir()) == [copy]


def test_other_files_are_never_replaced(copy):
    (copy / "notes.txt").write_text("mine")
    for path in (copy, copy / "notes.txt"):
        with pytest.raises(FileExistsError, match=r"notes\.txt"):
            wholeop.export(torch.cos, torch.zeros(2), path)
    assert (copy / "notes.txt").read_text() == "mine"
    with pytest.raises(FileNotFoundError, match="an export is a folder"):
        wholeop.load(copy / "missing")
