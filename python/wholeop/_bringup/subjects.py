"""A module as it was recorded, taken apart into ops, and what each of those should give."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wholeop import _native, engine
from wholeop._bringup import backends, references, tolerances
from wholeop._bringup.references.uses import Use
from wholeop._bringup.tolerances import Expected
from wholeop._catalogue import encoding, selecting, signatures
from wholeop._export.adapting import Adapter
from wholeop._io.stablehlo_files import Module

Values = dict[int, Tensor]
"""By their numbers in the module."""
EAGER, XLA = "eager", "decomposition"


@dataclass
class Site:
    """One op of the main function."""

    place: int
    name: str
    is_composite: bool
    version: int
    attributes: dict[str, Any]
    operands: list[int]
    results: list[int]
    label: str
    source: str


@dataclass
class Expectation:
    site: Site
    origin: str
    results: dict[int, Expected]
    """By value, for the results that are read and that have one right value."""


class Subject:
    def __init__(self, module: Module, adapter: Adapter, rtol: float | None = None) -> None:
        """``adapter`` makes the backend's form of each module that is cut from this one."""
        module.parsed.upgrade()
        self._module, self._adapter, self.rtol = module, adapter, rtol
        self.arguments, ops, self.results, types = module.parsed.main_ops()
        self.types = [(shape, encoding.decode(dtype)) for shape, dtype in types]
        places = engine.mlir_tools().places(module.text())
        self.sites = [Site(i, *op, *at) for i, (op, at) in enumerate(zip(ops, places, strict=True))]
        self._read = {*self.results, *(x for site in self.sites for x in site.operands)}
        constants = (site for site in self.sites if site.name == "stablehlo.constant")
        self._constants = {site.results[0]: repr(site.attributes) for site in constants}

    def composites(self) -> list[Site]:
        return [site for site in self.sites if site.is_composite and self.read_results(site)]

    def plain_ops(self) -> list[Site]:
        plain = (x for x in self.sites if not x.is_composite and x.name != "stablehlo.constant")
        return [site for site in plain if self.read_results(site)]

    def distinct(self, sites: list[Site]) -> list[list[Site]]:
        """Groups those that differ only in the values that they get while the module runs."""
        groups: dict[str, list[Site]] = {}
        for site in sites:
            operands = [self._constants.get(x) or self.types[x] for x in site.operands]
            results = [(self.types[x], x in self._read) for x in site.results]
            key = repr((site.name, site.version, site.attributes, operands, results))
            groups.setdefault(key, []).append(site)
        return list(groups.values())

    def read_results(self, site: Site) -> list[int]:
        return [value for value in site.results if value in self._read]

    def inputs_of(self, site: Site) -> list[int]:
        """Its operands that are no constants."""
        return [value for value in site.operands if value not in self._constants]

    def names_in(self, site: Site) -> dict[int, str]:
        """Of its operands and results."""
        operands, results = self._names_in(site)
        return dict(zip(site.operands + site.results, operands + results, strict=True))

    def _names_in(self, site: Site) -> tuple[list[str], list[str]]:
        bare = site.name.removeprefix("composite.")
        operands, results = [], site.attributes.get("result_names", [])
        if bare != site.name and bare in selecting.CATALOGUE:
            operands = signatures.operand_names(bare, site.attributes, len(site.operands))
            results = results or signatures.parts(bare)[2]

        def fitting(names: list[str], values: list[int]) -> list[str]:
            return [*map(str, names if len(names) == len(values) else range(len(values)))]

        return fitting(operands, site.operands), fitting(results, site.results)

    def tap(
        self, sites: list[Site], inputs: list[Tensor], backend: backends.Backend | None
    ) -> Values:
        """Runs the whole module, for what those ops take and give. No backend means XLA."""
        values = dict(zip(self.arguments, inputs, strict=True))
        wanted = (x for site in sites for x in (*site.operands, *self.read_results(site)))
        taps = [value for value in dict.fromkeys(wanted) if value not in values]
        module = self._like(self._module.parsed.tapped(taps))
        found = (
            backends.xla(module, inputs) if backend is None else self.run(module, inputs, backend)
        )
        return values | dict(zip(taps, found, strict=True))

    def alone(self, sites: list[Site]) -> Module:
        """It takes the inputs of each in turn, and gives their results that are read."""
        results = [value for site in sites for value in self.read_results(site)]
        return self._like(self._module.parsed.isolated([site.place for site in sites], results))

    def adapted(self, module: Module) -> Module:
        made = self._like(module.parsed.copy())
        self._adapter.apply(made)
        return made

    def run(self, module: Module, inputs: list[Tensor], backend: backends.Backend) -> list[Tensor]:
        """Takes and gives the types that ``module`` has, and runs the backend's form of it."""
        found = backend(self.adapted(module), [*map(self.narrowed, inputs)])
        results = []
        for result, (shape, dtype) in zip(found, module.parsed.interface()[1], strict=True):
            wanted = self.narrowed(torch.empty(shape, dtype=encoding.decode(dtype), device="meta"))
            if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
                given = f"{result.dtype}{[*result.shape]}"
                raise backends.BackendError(f"it gave a {given} for a {wanted.dtype}{shape}")
            results.append(result.to(encoding.decode(dtype)))
        return results

    def narrowed(self, x: Tensor) -> Tensor:
        """As the backend has it."""
        if self._adapter.has_int64 or x.dtype != torch.int64:
            return x
        return x.clamp(-(2**31), 2**31 - 1).int()

    def expectations(self, sites: list[Site], values: Values) -> Iterator[Expectation]:
        """What each should give for the operands that it has in ``values``."""
        others = [
            s for s in sites if not (s.is_composite and references.has_reference(s.name, s.version))
        ]
        inputs = [values[x] for site in others for x in self.inputs_of(site)]
        results = [value for site in others for value in self.read_results(site)]
        on_xla = [
            dict(zip(results, backends.xla(self.alone(others), given), strict=True))
            for given in ((inputs, tolerances.nudged(inputs)) if others else ())
        ]
        for site in sites:
            operands = [values[x] for x in site.operands]
            exact, *nearby = on_xla if site in others else self._near_eager(site, operands)
            reach = max(map(tolerances.largest, filter(tolerances.is_inexact, operands)), default=0)
            expected = {
                x: Expected.of(
                    exact[x], [each[x] for each in nearby if x in each], reach, self.rtol
                )
                for x in self.read_results(site)
                if x in exact
            }
            named = dict(zip(self._names_in(site)[0], operands, strict=True))
            if {"param", "grad", "lr"} <= named.keys() and (new := expected.get(site.results[0])):
                # Muon's update is computed in bfloat16, and is at most its rate in size.
                least = 2**-4 * named["lr"].item() * site.attributes.get("lr_scale", 0)
                expected[site.results[0]] = Expected.of_update(
                    new.value, named["param"], self.rtol, least
                )
            yield Expectation(site, XLA if site in others else EAGER, expected)

    def _near_eager(self, site: Site, operands: list[Tensor]) -> list[Values]:
        """Its results, those for nudged operands, and if it can, those from float64."""
        found = [self._on_eager(site, x) for x in (operands, tolerances.nudged(operands))]
        with contextlib.suppress(RuntimeError):
            doubled = [x.double() if x.dtype == torch.float32 else x for x in operands]
            found.append(self._on_eager(site, doubled))
        return found

    def _on_eager(self, site: Site, operands: list[Tensor]) -> Values:
        types = [self.types[value] for value in site.results]
        use = Use(
            site.name.removeprefix("composite."), operands, encoding.decode(site.attributes), types
        )
        found = zip(site.results, references.evaluate(use), strict=True)
        return {value: result for value, result in found if result is not None}

    def _like(self, parsed: _native.Module) -> Module:
        return Module(parsed, self._module.name, self._module.has_locations)
