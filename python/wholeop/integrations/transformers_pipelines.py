"""Keeps a model on the device in a pipeline of transformers, which would move it to the CPU."""

from types import ModuleType
from typing import Any

from wholeop.integrations import placement
from wholeop.integrations.patching import Original, around


def adapt(module: ModuleType) -> None:
    @around(module.Pipeline, "__init__")
    def follow_the_model(make: Original, pipeline: Any, *arguments: Any, **keywords: Any) -> None:
        model = arguments[0] if arguments else keywords.get("model")
        place = getattr(model, "device", None)
        is_open = keywords.get("device") is None and getattr(model, "hf_device_map", None) is None
        if is_open and placement.is_ours(place):
            keywords["device"] = place
        make(pipeline, *arguments, **keywords)
