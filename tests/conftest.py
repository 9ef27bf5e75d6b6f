"""What every test shares: the markers, the choice of profile, and one cache folder.

`HLO_TEST_PROFILE=long` takes larger samples. Compiled kernels and the launcher are kept in `build/test-cache`
between runs, unless `HLO_CACHE_DIR` names another folder.
"""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

os.environ.setdefault("HLO_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "test-cache"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes share one GPU

PROFILES = ("quick", "long")


def _has_gpu() -> bool:
    """Asks the driver's own tool, so that tests on HLO text need not start JAX."""
    tool = shutil.which("nvidia-smi")
    return tool is not None and subprocess.run([tool, "-L"], capture_output=True).returncode == 0


def pytest_configure(config: pytest.Config) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
    if os.environ.setdefault("HLO_TEST_PROFILE", "quick") not in PROFILES:
        raise pytest.UsageError(f"HLO_TEST_PROFILE must be one of {', '.join(PROFILES)}")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if os.environ["HLO_TEST_PROFILE"] != "long":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and not _has_gpu():
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
