"""Refuses to load the extension into a torch that it was not built against.

PyTorch's C++ interface changes between releases, so a mismatch would crash or give wrong values.
"""

import torch

from wholeop._build_info import TORCH_VERSION
from wholeop._versions import NEWEST_TORCH, OLDEST_TORCH, public

if public(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"wholeop was built against torch {TORCH_VERSION}, but torch {torch.__version__} is "
        f"installed. Run `pip install torch=={TORCH_VERSION}`. Or, for torch {OLDEST_TORCH} to "
        f"{NEWEST_TORCH}, build again in wholeop's clone: pip install --no-build-isolation ."
    )
