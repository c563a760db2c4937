import pytest
from guest_image import GUESTS
from guest_machine import booted, build_package


@pytest.fixture(scope="session")
def debian_package(tmp_path_factory):
    """The path of the .deb built from the working tree."""
    return build_package(tmp_path_factory.mktemp("package"))


@pytest.fixture(scope="session", params=list(GUESTS))
def guest(request, debian_package):
    """One guest per release, shared by all tests: each must clean up what would disturb the next."""
    with booted(GUESTS[request.param], debian_package) as machine:
        yield machine
