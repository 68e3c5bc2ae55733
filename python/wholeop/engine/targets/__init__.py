"""The part of each target that talks to jaxlib. The rest is in src/targets.

A platform's plugin needs nothing here, since ``generic`` serves it.
"""

from wholeop import _environment
from wholeop.engine.targets import hardware

BY_PATH = "plugin"
"""The name of the platform when it is given as the path of a plugin."""

GENERIC = "generic"
"""The name of the platform that is XLA's CPU client, treated as any plugin is."""


def name_for_handlers(platform: str) -> str:
    """What XLA's table of FFI handlers calls the platform."""
    if platform == BY_PATH:
        raise ValueError(
            "a plugin that is given by its path cannot be handed a kernel. Give the name of a "
            "custom-call target that it has already."
        )
    return {"cuda": "CUDA", "rocm": "ROCM", GENERIC: "cpu"}.get(platform, platform)


def expected() -> str:
    """The platform that the device will get, as far as that can be told without starting it."""
    asked = _environment.text("WHOLEOP_PLATFORM") or _environment.text("PJRT_DEVICE")
    return asked or hardware.accelerator() or "cpu"


def chips() -> int | None:
    """How many processes can each have an accelerator of their own, if any can."""
    return (hardware.nvidia_cards() or None) if expected().lower() in ("cuda", "gpu") else None
