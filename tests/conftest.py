import pytest
import wheels
from etc_files import etc  # noqa: F401
from first_release import SECOND, extract
from forking_lab import ForkingLab, ForkServer
from hypothesis import HealthCheck, settings
from lab import private_files

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_copy():
    with private_files() as copy:
        yield copy


@pytest.fixture(scope="session")
def fork_server(public_copy):
    with ForkServer(public_copy) as server:
        yield server


@pytest.fixture
def lab(public_copy, fork_server):
    """A new network namespace, with Debian 12's limit on a filter's size."""
    with ForkingLab(public_copy, fork_server) as made:
        yield made


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return wheels.build(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def first_release(public_copy):
    """The tree of the first release. Put it in PYTHONPATH to run that release."""
    return extract(public_copy.parent / "first-release")


@pytest.fixture(scope="session")
def last_release(public_copy):
    return extract(public_copy.parent / "last-release", SECOND)
