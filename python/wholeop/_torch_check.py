"""Refuses to load the extension into a torch that it was not built against.

PyTorch's C++ interface changes between releases, so a mismatch would crash or give wrong values.
"""

import torch

from wholeop._build_info import TORCH_VERSION

if torch.__version__.partition("+")[0] != TORCH_VERSION:
    raise ImportError(
        f"wholeop was built against torch {TORCH_VERSION}, but torch {torch.__version__} is "
        f"installed. Run: pip install torch=={TORCH_VERSION}"
    )
