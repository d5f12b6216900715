import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan():
    """In deterministic mode torch.empty fills with NaN, so that a missed store shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
