import pytest
from hub_models import forget_device

import wholeop


@pytest.fixture
def strict_and_forgotten():
    """For tests of trainers. Nothing may fall back, and Accelerate's choices end with the test."""
    with wholeop.options(strict=True):
        yield
    forget_device()
    assert not wholeop.metrics().fallbacks
