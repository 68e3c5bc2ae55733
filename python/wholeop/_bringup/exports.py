"""Tests a backend on the programs of an export, and makes their vectors."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from wholeop._bringup import backends, tolerances, vectors
from wholeop._bringup.backends import Backend, BackendError
from wholeop._bringup.subjects import Site, Subject
from wholeop._bringup.tolerances import Expected
from wholeop._export import folder
from wholeop._export.programs import Program

_NUDGES = 3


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
                f"{opened.path}: it was exported from the meta device, and so has no sample. Export "
                "the model with weights, and if need be with fewer layers."
            )
        self._sample, tensors = sample, opened.state() | sample
        entries = program.manifest["inputs"]
        if missing := [entry["name"] for entry in entries if entry["name"] not in tensors]:
            raise folder.ExportError(f"{opened.path}: its sample has no {missing[0]}")
        self._given = [tensors[entry["name"]] for entry in entries]
        self._inputs = [
            x.long() if e.get("narrowed") else x for e, x in zip(entries, self._given, strict=True)
        ]
        self._subject = Subject(*opened.source(program), rtol)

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
        finding = Finding(len(self._subject.composites()), [])
        try:
            finding.step_faults = self._step_faults(backend(self._program.module, self._given))
            # An optimizer can hide a wrong gradient, so the ops are always looked at. The
            # composites come first, while the backend may still fuse the rest.
            for sites in (self._subject.composites(), self._subject.plain_ops()):
                if finding.culprit is None:
                    self._search(sites, backend, finding)
        except BackendError as error:
            finding.step_faults.append(f"the backend fails: {error}")
            self._search_failure(backend, finding)
        return finding

    def _step_faults(self, found: list[Tensor]) -> list[str]:
        """Roundings add up over a step, so this finds only what no single op shows."""
        floats = (dtype for _, dtype in self._subject.types if dtype.is_floating_point)
        rounding = max((torch.finfo(dtype).eps for dtype in floats), default=0)
        nudged = (tolerances.nudged(self._given, seed, rounding) for seed in range(_NUDGES))
        nearby = [backends.xla(self._program.module, inputs) for inputs in nudged]
        faults = []
        for entry, actual, *others in zip(
            self._program.manifest["results"], found, *nearby, strict=True
        ):
            value = self._sample[f"results.{entry['name']}"]
            expected = Expected.of(value, others, torch.inf, self._subject.rtol)
            if entry["role"] == "parameter" and (actual.shape, actual.dtype) == (
                value.shape,
                value.dtype,
            ):
                actual = _without_flips(actual, value, self._given[entry["replaces"]])
            if fault := expected.fault_of(actual):
                faults.append(f"the result {entry['name']} {fault}")
        return faults

    def _search(self, sites: list[Site], backend: Backend, finding: Finding) -> None:
        subject = self._subject
        values = subject.tap(sites, self._inputs, backend) if sites else {}
        for expectation in subject.expectations(sites, values):
            names, faults = subject.names_in(expectation.site), []
            for value, expected in expectation.results.items():
                expected.value = subject.narrowed(expected.value)
                if fault := expected.fault_of(subject.narrowed(values[value])):
                    faults.append(f"the result {names[value]} {fault}")
            if faults and finding.culprit is not None:
                finding.later.append(expectation.site)
            elif faults:
                finding.culprit, finding.faults = expectation.site, faults
                finding.vector = vectors.vector_of(subject, expectation, values)
                finding.fails_alone = bool(finding.vector.faults_on(backend))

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


def _without_flips(actual: Tensor, expected: Tensor, old: Tensor) -> Tensor:
    """Adam makes a full step of a gradient that is only rounding, so a few may go the other way."""
    errors = (actual - expected).abs().flatten()
    worst = errors.topk(min(len(errors) // 50 + 2, len(errors) // 2)).indices
    flipped = worst[errors[worst] <= 2.1 * tolerances.largest(expected - old)]
    return actual.flatten().index_put((flipped,), expected.flatten()[flipped]).view(actual.shape)
