"""The guests that the tests ask for. One runs at a time, and the next ones' disks are made meanwhile."""

import concurrent.futures
import contextlib

from first_release import SECOND, extract
from guest_image import GUESTS
from guest_machine import booted, build_package, make_disk
from guest_scene import ALLOWED, UNITS, prepare

LAST_RELEASE = "last_release"  # A Debian 12 that has the last release's package, and has never seen the current one.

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
# The last release compiles a filter for each kind of rule at its first use.
COMPILE_FOR_LAST_RELEASE = f"""
    printf '[Service]\\nExecStart=true\\n[X-Alfwrapper]\\nAllow={ALLOWED}\\n' >{UNITS}/sample.service
    python3 -I -m alfwrapper.packaging.upgrade
    rm {UNITS}/sample.service
"""


class Pool(contextlib.AbstractContextManager):
    def __init__(self, folder, names):
        """`names` are the guests that will be asked for, in that order."""
        self._folder = folder
        self._worker = concurrent.futures.ThreadPoolExecutor(1)
        self._package = self._worker.submit(build_package, folder / "current")
        self._disks = {name: self._worker.submit(self._make_disk, name) for name in names}
        self._running = contextlib.ExitStack()
        self._name = self._guest = None

    def __exit__(self, *_):
        self.discard()
        self._worker.shutdown(cancel_futures=True)

    @property
    def package(self):
        """The path of the .deb built from the working tree."""
        return self._package.result()

    def _make_disk(self, name):
        if name != LAST_RELEASE:
            return make_disk(GUESTS[name], self.package, COMPILE)
        package = build_package(self._folder / "last", extract(self._folder / "tree", SECOND))
        return make_disk(12, package, COMPILE_FOR_LAST_RELEASE)

    def guest(self, name):
        if name != self._name:
            self.discard()
            self._guest = self._running.enter_context(booted(self._disks[name].result()))
            prepare(self._guest)
            self._name = name
        return self._guest

    def discard(self):
        self._name = None
        self._running.close()
