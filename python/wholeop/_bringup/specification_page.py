"""The specification of the common composites, in Markdown."""

import re
from pathlib import Path

from wholeop._bringup import examples
from wholeop._catalogue import signatures, specification
from wholeop._catalogue.selecting import CATALOGUE

_INTRODUCTION = Path(__file__).with_name("specification_introduction.md")


def page() -> str:
    names = specification.names()
    links = ", ".join(f"[`{name}`](#{name})" for name in names)
    return "\n".join([_INTRODUCTION.read_text(), f"## Composites\n\n{links}\n", *map(entry, names)])


def entry(name: str) -> str:
    own = specification.of(name)
    assert own is not None
    versions = CATALOGUE[name]["versions"]
    numbered = f"Version{'s' * (len(versions) > 1)} {', '.join(map(str, versions))}"
    rows = (
        f"| {', '.join(f'`{x}`' for x in names)} | {kind} | {text} |\n"
        for names, kind, text in _rows(name)
    )
    constraints = [f"- `{each}`\n" for each in own.constraints]
    if own.forward:
        constraints.append(
            f"- Those of [`{own.forward}`](#{own.forward}), and a gradient has the type of its "
            "tensor.\n"
        )
    parts = [
        f"### {name}",
        own.meaning,
        f"{numbered}: `{signatures.signature(name)}`",
        f"```py\n{own.formula}\n```",
        f"| Name | Kind | Meaning |\n| --- | --- | --- |\n{''.join(rows)}".rstrip(),
        "Constraints:",
        "".join(constraints).rstrip(),
        f"```mlir\n{_example(name)}\n```\n",
    ]
    return "\n\n".join(parts)


def terms(name: str) -> list[tuple[str, str, str]]:
    """The name, the kind and the meaning of each part of the signature. Raises if one has none."""
    own = specification.of(name)
    assert own is not None
    forward = specification.of(own.forward) if own.forward else None
    inherited = {**forward.results, **forward.terms} if forward else {}
    operands, attributes, results = (
        [x.rstrip("?[]") for x in part] for part in signatures.parts(name)
    )
    if unknown := (own.terms.keys() - {*operands, *attributes}) | (own.results.keys() - {*results}):
        raise ValueError(
            f"the specification of {name} has {min(unknown)}, which its signature lacks"
        )

    def meaning(term: str, table: dict[str, str]) -> str:
        if term in table:
            return table[term]
        if term == "grad_output":
            return "The gradient of the forward op's result."
        if term.startswith("grad_"):
            is_self = term == "grad_input" and "input" not in operands
            return "The gradient of the forward op's " + (
                "operand." if is_self else "operand of that name."
            )
        if term in inherited:
            return f"As in `{own.forward}`."
        raise ValueError(f"the specification of {name} does not say what {term} is")

    sides = (
        ("operand", operands, own.terms),
        ("attribute", attributes, own.terms),
        ("result", results, own.results),
    )
    return [(term, kind, meaning(term, table)) for kind, names, table in sides for term in names]


def _rows(name: str) -> list[tuple[list[str], str, str]]:
    rows: dict[tuple[str, str], list[str]] = {}
    for term, kind, text in terms(name):
        rows.setdefault((kind, text), []).append(term)
    return [(names, *rest) for rest, names in rows.items()]


def _example(name: str) -> str:
    line = next(x for x in examples.of(name)[0].module().splitlines() if "stablehlo.composite" in x)
    return re.sub(r" (\{composite_attr|\{decomposition|: \(tensor|: \(\))", r"\n  \1", line.strip())
