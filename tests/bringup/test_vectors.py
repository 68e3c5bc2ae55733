"""wholeop vectors."""

import json
import os

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import wholeop
from wholeop._bringup import backends, catalogue, examples, references
from wholeop._catalogue import selecting, specification
from wholeop._export.adapting import Adapter
from wholeop.cli import main

NAMES = sorted(selecting.COMPOSITES - {"mm"})


def index_of(path):
    return {
        each["name"]: each for each in json.loads((path / "vectors.json").read_text())["vectors"]
    }


def test_an_exports_vectors_have_eagers_results(network, tmp_path, capsys):
    main(["vectors", str(network), "-o", str(tmp_path)])
    index = index_of(tmp_path)
    assert {each["expected_from"] for each in index.values()} == {"eager"}
    counts = {each["name"]: each["count"] for each in wholeop.load(network).manifest["composites"]}
    for name, count in counts.items():
        assert name == "chlo.erf" or count == sum(
            x["uses"] for x in index.values() if x["op"] == name
        )
    assert (index["gelu_1"]["uses"], index["gelu_1"]["source"][:12]) == (2, "conftest.py:")

    x, y = (
        load_file(tmp_path / f"gelu_1.{kind}.safetensors")["0"] for kind in ("inputs", "expected")
    )
    with torch.backends.mkldnn.flags(False, None, None, None):
        assert y.equal(F.gelu(x))
    assert 0 < index["gelu_1"]["results"][0]["atol"] < 1e-4
    assert (tmp_path / "gelu_1.mlir").read_text().count('"composite.') == 1

    main(["check", str(tmp_path)])
    assert f"{len(index)} of {len(index)} vectors pass" in capsys.readouterr().out
    module = tmp_path / "gelu_1.mlir"
    module.write_text(module.read_text().replace("5.000000e-01", "5.001000e-01"))
    with pytest.raises(SystemExit, match="1"):
        main(["check", str(tmp_path)])
    assert "gelu_1: composite.gelu fails.\n  the result output is off by" in capsys.readouterr().out


def test_vectors_in_a_backends_own_form_still_come_from_eager(export_network, tmp_path):
    main(["vectors", str(export_network(profile="tenstorrent")), "-o", str(tmp_path)])
    index = index_of(tmp_path)
    assert '"tenstorrent.gelu"' in (tmp_path / "gelu_1.mlir").read_text()
    assert index["gelu_1"]["expected_from"] == "eager"
    assert load_file(tmp_path / "embedding_1.inputs.safetensors")["1"].dtype == torch.int32
    main(["check", str(tmp_path)])


def test_only_vectors_are_replaced(network, tmp_path):
    for ops in ("relu", "erf"):
        main(["vectors", "--ops", ops, "-o", str(tmp_path)])
    assert {each["op"] for each in index_of(tmp_path).values()} == {"composite.erf"}
    assert {"plain", "extremes"} <= {each["case"] for each in index_of(tmp_path).values()}
    (tmp_path / "erf_9.mlir").write_text("mine")
    for path in (tmp_path, tmp_path / "erf_9.mlir", network):
        with pytest.raises(SystemExit, match="only an empty folder or earlier vectors"):
            main(["vectors", "--ops", "erf", "-o", str(path)])
    assert (tmp_path / "erf_9.mlir").read_text() == "mine"
    with pytest.raises(SystemExit, match="no composite is named 'gelo'"):
        main(["vectors", "--ops", "gelo", "-o", str(tmp_path / "new")])


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.pop("op"),
        lambda entry: entry["results"][0].pop("name"),
        lambda entry: entry["results"][0].update(atol=float("nan")),
        lambda entry: entry["results"].clear(),
    ],
)
def test_a_damaged_index(tmp_path, damage):
    main(["vectors", "--ops", "log2", "-o", str(tmp_path)])
    index = json.loads((tmp_path / "vectors.json").read_text())
    damage(index["vectors"][0])
    (tmp_path / "vectors.json").write_text(json.dumps(index))
    with pytest.raises(SystemExit, match="the vector log2_1 is damaged"):
        main(["check", str(tmp_path)])


def test_eager_has_values_for_all_but_random_numbers_and_workspaces():
    assert all(examples.of(name) for name in NAMES)
    latest = {name: selecting.CATALOGUE[name]["version"] for name in NAMES}
    without = {x for x in NAMES if not references.has_reference(f"composite.{x}", latest[x])}
    assert {name for name in without if not selecting.CATALOGUE[name]["random"]} == {
        f"{name}_backward" for name in ("gru", "gru_cell", "lstm", "lstm_cell", "rnn")
    }


# The specification's tests go through the references of the common composites too.
OWN = sorted(references._REFERENCES.keys() - set(specification.names()))


@pytest.mark.parametrize("name", NAMES if os.environ.get("TESTS_EVERYTHING") else OWN + NAMES[::40])
def test_xla_passes_the_catalogues_vectors(name):
    made = list(catalogue.vectors_of([name], Adapter(), None, pytest.fail))
    assert made
    for vector in made:
        assert vector.expected
        assert vector.faults_on(backends.xla) == [], vector.entry
