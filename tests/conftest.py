import jax
import pytest
from hypothesis import settings

import jaxbip  # noqa: F401  (turns on double precision before any test builds an array)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("quick")

_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: (
        event.endswith("backend_compile_duration") and _compiled.append(details.get("fun_name"))
    )
)


def pytest_addoption(parser):
    parser.addoption("--all-combinations", action="store_true", help="see test_combinations.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture
def compilations():
    """The names of the programs compiled since the list was last cleared."""
    _compiled.clear()
    return _compiled


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    yield
    jax.clear_caches()  # thousands of live programs exhaust a process's memory maps
