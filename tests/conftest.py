import logging
import os

import pytest
from hypothesis import settings

# Ranks are forked from this process, so it must never start CUDA or a team of OpenMP threads.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture
def configure(monkeypatch):
    """Changes settings in this process: configure(retries=1)."""
    from nemo_ckpt_fix import settings as ours

    monkeypatch.setattr(ours, "_current", ours.current())

    def change(**values):
        for name, value in values.items():
            monkeypatch.setenv(ours.PREFIX + name.upper(), str(value))
        ours.reload()

    return change


@pytest.fixture
def logged():
    """The messages that the library logs in this process."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage().removeprefix("[nemo_ckpt_fix] "))
    logging.getLogger("nemo_ckpt_fix").addHandler(handler)
    yield lines
    logging.getLogger("nemo_ckpt_fix").removeHandler(handler)
