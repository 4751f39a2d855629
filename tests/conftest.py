"""Every test runs on the machine's GPU if it has one, and on the simulator otherwise."""

import fcntl
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import gpusim

TESTS = Path(__file__).parent
LONG = TESTS / "long"
STACKS = TESTS / "stacks"  # left to `make test-stacks`, and its long cases to `make test-long`
CACHE = TESTS.parent / "build" / "test-cache"

os.environ["PYTRITON_OPS_CACHE_DIR"] = str(CACHE / "kernels")
os.environ["TRITON_CACHE_DIR"] = str(CACHE / "triton")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(CACHE / "inductor")
os.environ.pop("PYTRITON_OPS_BACKEND", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers and ranks already fill the cores
# Other folders' conftests read it before pytest has parsed its options. Child processes inherit it.
if "--as-on-gpu" in sys.argv:
    os.environ["TESTS_AS_ON_GPU"] = "1"
gpusim.install_if_no_gpu()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,  # the first example compiles kernels
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--as-on-gpu", action="store_true", help="take a real GPU's branches on the simulator"
    )
    parser.addoption("--with-long", action="store_true", help="also run the long tests")
    parser.addoption(
        "--failures-at-once", action="store_true", help="print each failure when it happens"
    )


class FailuresAtOnce:
    """A run that is cut short may never print its summary."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed and (terminal := self.config.pluginmanager.get_plugin("terminalreporter")):
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)

    pytest_collectreport = pytest_runtest_logreport


def pytest_configure(config):
    if config.getoption("failures_at_once"):
        config.pluginmanager.register(FailuresAtOnce(config))
    config.addinivalue_line("markers", "simulator: needs the simulator's checks or counts")
    config.addinivalue_line("markers", "long: left to `make test-long`, as all of tests/long is")


def pytest_report_header():
    return f"GPU: {'simulated' if gpusim.is_active() else 'real'}"


def pytest_ignore_collect(collection_path, config):
    # pytest does not ask about a path that was named on the command line.
    is_left_out = collection_path in (LONG, STACKS) and not config.getoption("with_long")
    return True if is_left_out else None


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    if not config.getoption("with_long"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    for item in items:
        if item.path.is_relative_to(LONG):
            item.add_marker("long")


def pytest_runtest_setup(item):
    from tests.support.device import SIMULATED  # only now, since it imports torch

    if item.get_closest_marker("simulator") and not SIMULATED:
        pytest.skip("needs the simulator, and this machine has a real GPU")


@pytest.fixture
def much_memory():
    """Such tests take turns across workers, and leave nothing in torch's allocator."""
    import torch

    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "much-memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    return request.param


@pytest.fixture(params=["cuda", "triton", "torch"])
def any_backend(request):
    return request.param
