"""Stands for ``torch_xla.test.test_utils``, which torch_xla's training scripts log with."""

from datetime import datetime
from typing import Any

from .. import _missing
from ..debug import metrics


def now(format: str = "%H:%M:%S") -> str:
    return datetime.now().strftime(format)


def print_training_update(
    device: object,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    rates = {"Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print("Training", device, Epoch=epoch, Step=step, Loss=f"{loss:.5f}", **rates)
    write_to_summary(
        summary_writer, None, {"examples/sec": rate, "average_examples/sec": global_rate}
    )


def print_test_update(
    device: object, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    shown = None if accuracy is None else f"{accuracy:.2f}"
    _print("Test", device, Step=step, Epoch=epoch, Accuracy=shown)


def _print(phase: str, device: object, **fields: object) -> None:
    pairs = [f"{key}={value}" for key, value in fields.items() if value is not None]
    print("|", phase, f"Device={device}/0", *pairs, f"Time={now()}", flush=True)


def get_summary_writer(logdir: str | None) -> Any:
    """It needs the tensorboard package."""
    if not logdir:
        return None
    from torch.utils.tensorboard.writer import SummaryWriter

    return SummaryWriter(logdir)


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: dict[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is None:
        return
    counters = metrics.counter_names() if write_xla_metrics else []
    scalars = (dict_to_write or {}) | {name: metrics.counter_value(name) for name in counters}
    for name, value in scalars.items():
        summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.close()


_missing.explain(__name__)
