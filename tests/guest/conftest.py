import os

import pytest
from guest_image import GUESTS
from guest_pool import Pool
from guest_scene import Scene


@pytest.fixture(scope="session")
def pool(request, tmp_path_factory):
    names = dict.fromkeys(filter(None, map(guest_of, request.session.items)))
    with Pool(tmp_path_factory.mktemp("packages"), names) as made:
        yield made


@pytest.fixture(scope="module")
def guest(request, pool):
    """It goes on to the next file's tests, so each test must clean up what would disturb them."""
    yield pool.guest(request.param)
    if spoils_guest(request.node):
        pool.discard()


@pytest.fixture
def scene(guest):
    made = Scene(guest)
    yield made
    made.close()


@pytest.fixture(scope="module")
def shared_scene(request, guest):
    """For what is too slow to set up for each test of a file."""
    made = Scene(guest)
    yield made
    if not spoils_guest(request.node):
        made.close()


def guest_of(item):
    return item.callspec.params["guest"] if "guest" in item.fixturenames else ""


def spoils_guest(node):
    return bool(node.get_closest_marker("spoils_guest"))


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(*guests): to save time, run there alone, unless EVERY_RELEASE is set")
    config.addinivalue_line("markers", "needs(guest): it can run nowhere else")
    config.addinivalue_line("markers", "spoils_guest: this file cleans nothing up, and its guest is thrown away")


def pytest_generate_tests(metafunc):
    if "guest" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker
        chosen = marker("needs") or (not os.environ.get("EVERY_RELEASE") and marker("only_on"))
        metafunc.parametrize("guest", chosen.args if chosen else list(GUESTS), indirect=True, scope="module")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Orders the tests for the fewest boots."""
    items.sort(key=lambda item: (guest_of(item), spoils_guest(item), item.path, item.location[1]))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    if report.failed and call.excinfo.errisinstance(AssertionError) and "guest" in item.funcargs:
        report.sections.append(("the guest's journal", item.funcargs["guest"].journal()))
