"""What `alfwrapper install` puts on a machine."""

import pytest
from guest_scene import ALLOWED
from test_guest_package import faults_in

pytestmark = [pytest.mark.only_on("debian12"), pytest.mark.spoils_guest]

COPY = """
    mkdir {0}
    cp -a /usr/lib/python3/dist-packages/alfwrapper {0}/
    cd {0}
"""


def test_install_refuses_code_that_a_user_can_write(scene):
    scene.afterwards("rm -r /opt/loose")
    scene.run(COPY.format("/opt/loose") + "chown alice alfwrapper/cli/run.py")
    result = scene.run("cd /opt/loose; python3 -m alfwrapper install", check=False)
    assert result.returncode == 2 and "/opt/loose/alfwrapper/cli/run.py: a user can write this" in result.stderr
    scene.run("test ! -e /usr/local/bin/alfwrapper")


def test_install_works_without_the_deb(shared_scene):
    scene = shared_scene
    scene.run(COPY.format("/opt/own") + "ALFWRAPPER_FORCE_REMOVE=1 dpkg --remove alfwrapper")
    scene.run("cd /opt/own; python3 -m alfwrapper install")
    assert scene.output("man --where alfwrapper").startswith("/usr/local/")
    assert faults_in(scene, scene.output("ls -d /usr/local/lib/systemd/system/alfwrapper[-@]*").split()) == ""
    scene.broker()
    assert scene.status(scene.as_alice) == {}
    broker = scene.show("alfwrapper-broker.service", "InvocationID")
    scene.run("cd /opt/own; python3 -m alfwrapper install")
    assert scene.show("alfwrapper-broker.service", "InvocationID") not in ("", broker)

    scene.web(rules="", hook="", wrapper="")
    scene.run(f"alfwrapper protect web.socket --allow {ALLOWED}")
    scene.assert_filtered()
