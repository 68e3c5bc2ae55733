"""Trains one step of every causal language model in transformers, at a tiny size, beside eager.

It prints the table of docs/reference/models.md, and fails if a model that eager trains differs,
raises or falls back, other than those in KNOWN. Give model types as arguments to try only those.
"""

import argparse
import concurrent.futures
import copy
import multiprocessing
import os
import resource
import sys
import warnings
from collections import Counter

os.environ |= {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}

import torch
import transformers
from tiny_models import build
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import wholeop
from wholeop import _native

WHOLE = {
    "scaled_dot_product_attention": "attention",
    "linear_cross_entropy": "head",
    **{name: name for name in ("rms_norm", "layer_norm", "rope", "swiglu", "gelu", "experts")},
    **{name: name for name in ("grouped_mm", "causal_conv1d", "gated_delta_rule", "mamba2_scan")},
    "selective_scan": "selective_scan",
}
TOLERANCE = 1e-4
"""Of each gradient's difference from eager's, over the length of the whole gradient."""
KNOWN = {"kolibri1_1": "It casts to float8, which the device does not have."}

misses = set()


def begin():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    # A model that has not shrunk fails alone.
    resource.setrlimit(resource.RLIMIT_DATA, (8 * 2**30,) * 2)
    _native.watch_losses(lambda kind, text, _: kind == "fusion" and misses.add(text))


def step(model, device):
    model = copy.deepcopy(model).to(device)
    ids = torch.randint(4, 90, (2, 24), generator=torch.Generator().manual_seed(0)).to(device)
    outputs = model(input_ids=ids, labels=ids)
    outputs.loss.backward()
    wholeop.sync()
    counts = wholeop.metrics()
    gradients = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    return outputs.loss.detach().cpu(), gradients, counts


def outcome_of(name):
    """The result, the whole ops, and what stayed in small ops."""
    try:
        model = build(name)
        loss, gradients, _ = step(model, "cpu")
        length = torch.nn.utils.get_total_norm(gradients.values())
        if not length.isfinite():
            return "not tried", "", "Eager's gradient is not finite."
    except Exception as error:
        return "not tried", "", f"{type(error).__name__}: {error}"
    wholeop.reset_metrics()
    misses.clear()
    try:
        our_loss, ours, counts = step(model, "wholeop")
    except Exception as error:
        return "raises", "", f"{type(error).__name__}: {error}"
    formed = ", ".join(label for whole, label in WHOLE.items() if counts.composites[whole])
    if counts.fallbacks:
        return "falls back", formed, ", ".join(counts.fallbacks)
    errors = [(ours[key] - x).norm() / length for key, x in gradients.items() if key in ours]
    worst = torch.stack([(our_loss / loss - 1).abs(), *errors]).max()
    if ours.keys() != gradients.keys() or not worst <= TOLERANCE:
        return "differs", formed, f"by {worst:.1e}"
    return "equal", formed, " ".join(sorted(misses))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--why", action="store_true", help="give each reason in full")
    arguments = parser.parse_args()
    print("| Model | Beside eager | Whole ops | Stays in small ops |\n| --- | --- | --- | --- |")
    totals, has_failed = Counter(), False
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(None, context, begin) as pool:
        outcomes = pool.map(outcome_of, arguments.models)
        for name, (result, formed, reason) in zip(arguments.models, outcomes, strict=True):
            totals[result] += 1
            has_failed |= result not in ("equal", "not tried") and name not in KNOWN
            if not arguments.why and result in ("equal", "not tried"):
                reason = brief(reason) if result == "equal" else ""
            elif not arguments.why:
                reason = KNOWN.get(name, reason)
            print(
                f"| `{name}` | {result} | {formed} | {' '.join(reason.split())[:400]} |", flush=True
            )
    print("\n" + ", ".join(f"{count} {result}" for result, count in totals.most_common()))
    sys.exit(has_failed)


def brief(reasons):
    names = {label: f"{name} stays" for name, label in WHOLE.items()} | {"head": "The loss is not"}
    return ", ".join(label for label, start in names.items() if start in reasons)


if __name__ == "__main__":
    main()
