"""Fits a module to an export's backend."""

from dataclasses import dataclass

from wholeop import _native, profiles
from wholeop._io import stablehlo_files
from wholeop.profiles.reporting import Report


@dataclass(frozen=True)
class Adapter:
    profile: profiles.Profile | None = None
    wants_int64: bool = True

    @property
    def has_int64(self) -> bool:
        return self.wants_int64 and not (self.profile and self.profile.forbids_64_bit_integers)

    @property
    def changes(self) -> bool:
        return self.profile is not None or not self.wants_int64

    def apply(self, module: stablehlo_files.Module) -> Report | None:
        report = None if self.profile is None else self.profile.apply(module)
        if not self.wants_int64:
            try:
                module.parsed.narrow_integers()
            except _native.BadModule as error:
                raise stablehlo_files.ModuleError(f"{module.name}: {error}") from None
        return report
