"""The world of one process with one device."""

import os
from collections.abc import Sequence


def refuse(asked: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(f"{asked}, but wholeop has one process and one device. {remedy}")


def require_alone() -> None:
    """Processes from a launcher such as torchrun would each train on their own, unnoticed."""
    size = os.environ.get("WORLD_SIZE", "")
    if size.isdecimal() and int(size) > 1:
        raise refuse(f"WORLD_SIZE is {size}", "Start the script once, with `wholeop run`.")


def require_groups(groups: Sequence[Sequence[int]] | None) -> None:
    require_alone()
    if groups and [list(group) for group in groups] != [[0]]:
        raise refuse(f"the replica groups are {groups}", "Pass groups=None.")
