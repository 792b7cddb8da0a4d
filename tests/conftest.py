import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=10, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_and_unchanged_defaults():
    torch.manual_seed(0)
    yield
    # A float64 default, which geomstats can set, would hide float32 faults from later tests.
    assert torch.get_default_dtype() == torch.float32
