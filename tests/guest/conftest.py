import contextlib
import os

import pytest
from guest_image import GUESTS
from guest_machine import booted, build_package
from guest_scene import Scene, prepare

# BCC is slow under emulation, so these C filters are put into the cache beforehand, where any user finds them.
# The example's filter is still compiled in the guest.
COMPILE = """
python3 -IB -c '
from alfwrapper.bpf.compiler import compile_filter
from alfwrapper.bpf.compiler.source import locate
inside = "/mnt/tests/guest/inside"
for path, is_tcp in (f"{inside}/last_byte.c", 1), (f"{inside}/reads.c", 0), ("dns.c", 0), ("dns.c", 1):
    compile_filter(locate(path), {"ALF_TCP": is_tcp})
'
chmod a+r /var/cache/alfwrapper/*
"""


@pytest.fixture(scope="session")
def debian_package(tmp_path_factory):
    """The path of the .deb built from the working tree."""
    return build_package(tmp_path_factory.mktemp("package"))


@pytest.fixture(scope="session", params=list(GUESTS))
def guest(request, debian_package):
    """One guest per release, shared by all tests: each must clean up what would disturb the next."""
    with booted(GUESTS[request.param], debian_package, COMPILE) as machine:
        prepare(machine)
        yield machine


@pytest.fixture
def scene(guest):
    with contextlib.closing(Scene(guest)) as made:
        yield made


@pytest.fixture(scope="module")
def shared_scene(guest):
    """For what is too slow to set up for each test of a file."""
    with contextlib.closing(Scene(guest)) as made:
        yield made


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(*guests): to save time, run there alone, unless EVERY_RELEASE is set")
    config.addinivalue_line("markers", "last: it leaves its guest unfit for other tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def is_wanted(item):
        marker = item.get_closest_marker("only_on")
        return not marker or item.callspec.params["guest"] in marker.args

    def turn(item):
        guest = item.callspec.params["guest"] if "guest" in item.fixturenames else ""
        return guest, bool(item.get_closest_marker("last"))

    if not os.environ.get("EVERY_RELEASE"):
        items[:] = filter(is_wanted, items)
    # A test that boots a guest of its own goes before the shared ones are up, so that only one runs at a time.
    items.sort(key=turn)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    if report.failed and call.excinfo.errisinstance(AssertionError) and "guest" in item.funcargs:
        report.sections.append(("the guest's journal", item.funcargs["guest"].journal()))
