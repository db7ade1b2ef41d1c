import os

import pytest
import torch

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["llama", "t5"])
def kind(request):
    """One causal and one encoder-decoder architecture."""
    return request.param


@pytest.fixture(autouse=True)
def fresh_accelerate_state():
    """Accelerate remembers the first run's device and precision for the whole process."""
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    from command import furnish

    monkeypatch.chdir(tmp_path)
    furnish()
