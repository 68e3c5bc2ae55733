"""The specification is complete, and what it says is what eager PyTorch does."""

import formulas
import pytest
import torch
from torch.utils._pytree import tree_map_only

from support import ROOT
from wholeop._bringup import examples, references, specification_page, tolerances
from wholeop._bringup.references.uses import Use
from wholeop._catalogue import encoding, specification
from wholeop.cli import main


def test_the_page_is_what_the_entries_say(capsys):
    main(["ops", "--spec"])
    assert capsys.readouterr().out == (ROOT / "docs/reference/specification.md").read_text(), (
        "run: make catalogue"
    )
    main(["ops", "--spec", "gelu"])
    assert capsys.readouterr().out.startswith("### gelu\n")
    with pytest.raises(SystemExit, match="2"):
        main(["ops", "--spec", "acos"])


def widened(x):
    return x.double() if x.is_floating_point() else x


@pytest.mark.parametrize("name", specification.names())
def test_a_formula_gives_eagers_values_and_its_constraints_hold(name):
    tried = 0
    for example in examples.of(name):
        operands = example.operands()
        if example.case != "plain" or any(x.is_complex() for x in operands):
            continue
        types = [(shape, encoding.decode(dtype.encode())) for shape, dtype in example.result_types]
        use = Use(name, operands, encoding.decode(example.attributes), types)
        results = references.evaluate(use)
        labels = [x for x, kind, _ in specification_page.terms(name) if kind == "result"]
        named = {
            labels[place]: x
            for place, x in zip(use.places, results, strict=True)
            if place < len(labels)
        }
        given = tree_map_only(torch.Tensor, widened, use.given)
        found = formulas.run(name, given, {k: x.shape for k, x in named.items()}, operands[0].dtype)
        pairs = [(found[label], x) for label, x in named.items() if label != "grads"]
        pairs += zip(found["grads"], results[1:], strict=False) if name == "clip_grad_norm" else []
        for actual, value in pairs:
            if value.numel():
                actual = torch.as_tensor(actual).detach().to(value.dtype).reshape(value.shape)
                allowed = tolerances.Expected.of(value, [], 0, None)
                assert allowed.fault_of(actual) is None, (example.number, example.attributes)

        names = (
            formulas.VOCABULARY | use.given | {k: x for k, x in named.items() if k not in use.given}
        )
        for constraint in specification.of(name).constraints:
            code = compile(constraint, name, "eval")
            if all(names.get(each, True) is not None for each in code.co_names):
                assert eval(code, names), (constraint, example.number)
        tried += 1
    assert tried
