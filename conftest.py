import os

import pytest
import torch
from hypothesis import settings

os.environ["WANDB_MODE"] = "disabled"
# Tests run in parallel, so each worker and its children keep to one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ.pop("MODEGRAFT", None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
