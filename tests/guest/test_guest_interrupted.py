"""What a first `protect` leaves when it is killed after it has written its drop-ins."""

import pytest
from guest_scene import ALLOWED, DENIED, UNITS

from alfwrapper.control.protect import drop_ins

pytestmark = pytest.mark.only_on("debian12")


def leave_rules(scene, service):
    scene.afterwards(f"alfwrapper protect --undo {service}")
    text = f"{drop_ins.HEADER}{drop_ins.companion_section(service)}\n[X-Alfwrapper]\nAllow={ALLOWED}\n"
    scene.guest.put(drop_ins.rules_path(service), text)


def test_a_socket_that_is_filtered_by_hand_follows_the_changes_of_its_service(scene):
    scene.web(rules="", hook="", wrapper="")
    scene.run("systemctl start web.socket web.service")
    leave_rules(scene, "web.service")
    hook = f"{drop_ins.HEADER}[Socket]\nExecStartPost=+alfwrapper attach --unit web.service\n"
    scene.guest.put(f"{UNITS}/web.socket.d/alfwrapper-web.service.conf", hook)
    scene.run("systemctl daemon-reload; alfwrapper attach --unit web.socket", timeout=300)  # As `audit` advises.
    scene.assert_filtered()
    scene.run(f"alfwrapper protect web.service --allow {DENIED}", timeout=300)
    assert scene.ask(ALLOWED, DENIED) == ["dropped", f"hello, {DENIED}"]


def test_the_same_protect_again_makes_systemd_load_the_drop_in(scene):
    scene.unit("app.service", "[Service]\nExecStart=false\n")  # systemd keeps a failed unit loaded.
    scene.load()
    scene.run("systemctl start app.service || true; until systemctl is-failed app.service; do sleep 0.3; done")
    leave_rules(scene, "app.service")
    assert "unchanged" not in scene.output(f"alfwrapper protect app.service --allow {ALLOWED}", timeout=300)
    assert "alfwrapper@app.service.service" in scene.show("app.service", "Requires")
