"""What `audit` says of a rootless container."""

import json

from lab import NOBODY, PYTHON, inside
from machine_lab import MachineLab

# Every other audit on this machine would see a real one, so only this command is told of it.
WITH_A_ROOTLESS_CONTAINER = f"""
import sys
from alfwrapper import cli
from alfwrapper.control.containers import runtimes
runtimes.rootless = lambda: [({NOBODY}, "web")]
sys.argv = ["alfwrapper", *sys.argv[4:]]
sys.exit(cli.main())
"""


def test_rootless_container_is_a_finding_until_the_machine_is_closed(lab):
    machine = MachineLab(lab)

    def is_a_finding():
        done = lab.run("audit", "--json", before=[*inside(machine.shell), PYTHON, "-c", WITH_A_ROOTLESS_CONTAINER])
        return any("the rootless container web" in each for each in json.loads(done.stdout)["containers"])

    assert is_a_finding()
    machine.close("DryRun=yes")
    assert is_a_finding()
    machine.reload("")
    assert not is_a_finding()
