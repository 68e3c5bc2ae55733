"""Tests a backend on the programs of an export, and makes their vectors."""

import bisect
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from wholeop._bringup import backends, tolerances, vectors
from wholeop._bringup.backends import Backend, BackendError
from wholeop._bringup.subjects import Expectation, Site, Subject, Values
from wholeop._bringup.tolerances import Expected
from wholeop._export import folder, programs
from wholeop._export.programs import Program

_NUDGES = 3
_STEPS = 2


@dataclass
class Finding:
    """What a backend makes of one program."""

    composites: int
    step_faults: list[str]
    """Of the program's own results."""
    culprit: Site | None = None
    faults: list[str] = field(default_factory=list)
    vector: vectors.Vector | None = None
    fails_alone: bool = False
    later: list[Site] = field(default_factory=list)
    """Other ops that are wrong for the operands that they get."""

    @property
    def passes(self) -> bool:
        return not self.step_faults and self.culprit is None


class Trial:
    """One program, with its sample."""

    def __init__(self, opened: folder.Folder, program: Program, rtol: float | None) -> None:
        self._program, sample = program, opened.sample(program)
        if sample is None:
            raise ValueError(
                f"{opened.path}: it was exported from the meta device, and so has no sample. "
                "Export the model with weights, and if need be with fewer layers."
            )
        tensors, entries = opened.state() | sample, program.manifest["inputs"]
        results = [f"results.{entry['name']}" for entry in program.manifest["results"]]
        if missing := [x for x in (*(e["name"] for e in entries), *results) if x not in tensors]:
            raise folder.ExportError(f"{opened.path}: its sample has no {missing[0]}")
        self._sample = [tensors[e["name"]] for e in entries], [tensors[name] for name in results]
        self._subject = Subject(*opened.source(program), rtol)
        self._later = self._some_steps_later(self._sample[0])
        pairs = zip(entries, self._later, strict=True)
        self._inputs = [x.long() if entry.get("narrowed") else x for entry, x in pairs]

    @property
    def is_finite(self) -> bool:
        """Where the sample has NaN, any backend agrees with it."""
        return not any(x.isnan().any() for x in self._sample[1])

    def _some_steps_later(self, given: list[Tensor]) -> list[Tensor]:
        """A fresh model hides faults behind weights that are all 1 or 0, and state that is 0."""
        manifest, generator = self._program.manifest, torch.Generator().manual_seed(0)
        inputs = list(given)
        for place, (entry, x) in enumerate(zip(manifest["inputs"], given, strict=True)):
            if entry["role"] == "parameter" and x.is_floating_point() and x.unique().numel() == 1:
                inputs[place] = x + (torch.rand(x.shape, generator=generator) / 4).to(x.dtype)
        replacing = [(i, e) for i, e in enumerate(manifest["results"]) if "replaces" in e]
        is_update = self._program.name == programs.UPDATE
        for _ in range(_STEPS if replacing else 0):
            results = backends.xla(self._program.module, inputs)
            if any(x.isnan().any() for x in results):
                return given
            for place, entry in replacing:
                if entry["role"] != "argument" and not (is_update and entry["role"] == "gradient"):
                    inputs[entry["replaces"]] = results[place]
        return inputs

    def vectors(self) -> Iterator[vectors.Vector]:
        groups = self._subject.distinct(self._subject.composites())
        sites = [group[0] for group in groups]
        values = self._subject.tap(sites, self._inputs, None) if sites else {}
        for group, expectation in zip(
            groups, self._subject.expectations(sites, values), strict=True
        ):
            more = {"program": self._program.name, "uses": len(group)}
            yield vectors.vector_of(self._subject, expectation, values, **more)

    def on(self, backend: Backend) -> Finding:
        """Each op is judged on the operands that the backend gave it, so no error is passed on."""
        subject, module = self._subject, self._program.module
        finding = Finding(len(subject.composites()), [])
        try:
            finding.step_faults = self._step_faults(backend, *self._sample)
            if not finding.step_faults and any(map(operator.is_not, self._later, self._sample[0])):
                finding.step_faults = self._step_faults(
                    backend, self._later, backends.xla(module, self._later)
                )
            # An optimizer can hide a wrong gradient, so the ops are always looked at. The
            # composites are tapped by themselves, so that the backend may still fuse the rest.
            wrong = [
                *self._wrong(subject.composites(), backend),
                *self._wrong(subject.plain_ops(), backend),
            ]
        except BackendError as error:
            finding.step_faults.append(f"the backend fails: {error}")
            self._search_failure(backend, finding)
            return finding
        wrong.sort(key=lambda each: each[0].site.place)
        for place, (expectation, faults, values) in enumerate(wrong):
            vector = vectors.vector_of(subject, expectation, values)
            fails_alone = bool(vector.faults_on(backend))
            # A compiler may compute an operand twice, and round the one that it shows otherwise.
            if fails_alone or finding.step_faults:
                finding.culprit, finding.faults = expectation.site, faults
                finding.vector, finding.fails_alone = vector, fails_alone
                finding.later = [each.site for each, _, _ in wrong[place + 1 :]]
                break
        return finding

    def _step_faults(
        self, backend: Backend, given: list[Tensor], wanted: list[Tensor]
    ) -> list[str]:
        """Roundings add up over a step, so this finds only what no single op shows."""
        module, rtol = self._program.module, self._subject.rtol
        found = backend(module, given)
        floats = (dtype for _, dtype in self._subject.types if dtype.is_floating_point)
        coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
        nudged = [tolerances.nudged(given, i, torch.finfo(coarsest).eps) for i in range(_NUDGES)]
        nearby = [backends.xla(module, inputs) for inputs in nudged]
        faults = []
        for entry, actual, value, *others in zip(
            self._program.manifest["results"], found, wanted, *nearby, strict=True
        ):
            if entry["role"] == "parameter" and tolerances.is_inexact(value):
                olds = [inputs[entry["replaces"]] for inputs in (given, *nudged)]
                changes = [*map(tolerances.change_between, others, olds[1:])]
                share = tolerances.share_of(coarsest, rtol)
                fault = tolerances.training_fault(actual, value, olds[0], changes, share)
            else:
                fault = Expected.of(value, others, torch.inf, rtol).fault_of(actual)
            faults += [f"the result {entry['name']} {fault}"] if fault else []
        return faults

    def _wrong(
        self, sites: list[Site], backend: Backend
    ) -> Iterator[tuple[Expectation, list[str], Values]]:
        subject = self._subject
        values = subject.tap(sites, self._inputs, backend) if sites else {}
        for expectation in subject.expectations(sites, values):
            names, faults = subject.names_in(expectation.site), []
            for value, expected in expectation.results.items():
                expected.value = subject.narrowed(expected.value)
                if fault := expected.fault_of(subject.narrowed(values[value])):
                    faults.append(f"the result {names[value]} {fault}")
            if faults:
                yield expectation, faults, values

    def _search_failure(self, backend: Backend, finding: Finding) -> None:
        """Halves the ops, side by side in one module, down to the first that cannot be run."""
        subject = self._subject
        ops = sorted(subject.composites() + subject.plain_ops(), key=lambda site: site.place)
        sites = [group[0] for group in subject.distinct(ops)]
        values = subject.tap(sites, self._inputs, None) if sites else {}

        def fails(last: int) -> bool:
            inputs = [values[x] for site in sites[: last + 1] for x in subject.inputs_of(site)]
            try:
                subject.run(subject.alone(sites[: last + 1]), inputs, backend)
            except BackendError:
                return True
            return False

        first = bisect.bisect_left(range(len(sites)), True, key=fails)
        for expectation in subject.expectations(sites[first : first + 1], values):
            vector = vectors.vector_of(subject, expectation, values)
            if faults := vector.faults_on(backend):
                finding.culprit, finding.faults = expectation.site, faults
                finding.vector, finding.fails_alone = vector, True
