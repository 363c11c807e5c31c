import os

import pytest
import torch
from hypothesis import settings

os.environ["WANDB_MODE"] = "disabled"
os.environ.pop("MODEGRAFT", None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
