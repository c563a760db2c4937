"""What a first `protect` leaves when it is killed halfway, and the commands that finish it."""

import pytest
from guest_scene import ALLOWED, DENIED, UNITS

from alfwrapper.control.protect import drop_ins

pytestmark = pytest.mark.only_on("debian12")

BANNED = "127.0.0.3"
KILLED_BEFORE_THE_SOCKET = """
    import os
    from alfwrapper.cli import main
    from alfwrapper.enforce.targets.adoption import OpenSockets
    OpenSockets.attach = lambda *_: os.kill(os.getpid(), 9)
    main()
"""


@pytest.fixture
def half_protected(scene):
    """web.service has its filter, and its socket has none."""
    scene.web(rules="", hook="", wrapper="")
    scene.file("/run/killed.py", KILLED_BEFORE_THE_SOCKET)
    scene.forget_rules_afterwards()
    protect = f"python3 -I /run/killed.py protect web.service --allow {ALLOWED},{BANNED}"
    assert scene.run(f"systemctl start web.socket web.service; {protect}; true", check=False).returncode == 137
    assert scene.ask(DENIED) == [f"hello, {DENIED}"]
    return scene


def test_a_ban_also_filters_the_socket_that_was_left_out(half_protected):
    half_protected.run(f"alfwrapper deny web {BANNED} --no-keep")
    assert half_protected.ask(BANNED) == ["dropped"]
    half_protected.assert_filtered()


def test_status_reports_that_socket_and_a_reload_filters_it(half_protected):
    (problem,) = half_protected.status()["web"]["problems"]
    assert problem.endswith("has no filter; run `alfwrapper attach --unit web.service`")
    half_protected.run("alfwrapper reload web")
    half_protected.assert_filtered()


def test_a_socket_that_is_filtered_by_hand_follows_the_changes_of_its_service(half_protected):
    half_protected.run("alfwrapper attach --unit web.socket")  # As `audit` advises.
    half_protected.assert_filtered()
    half_protected.run(
        f"sed -i s/{ALLOWED}/{DENIED}/ {UNITS}/web.service.d/alfwrapper.conf; alfwrapper reload web.service"
    )
    assert half_protected.ask(ALLOWED, DENIED) == ["dropped", f"hello, {DENIED}"]


def test_the_same_protect_again_makes_systemd_load_the_drop_in(scene):
    scene.unit("app.service", "[Service]\nExecStart=false\n")  # systemd keeps a failed unit loaded.
    scene.forget_rules_afterwards()
    scene.load()
    scene.run("systemctl start app.service || true; until systemctl is-failed app.service; do sleep 0.3; done")
    text = f"{drop_ins.HEADER}{drop_ins.companion_section('app.service')}\n[X-Alfwrapper]\nAllow={ALLOWED}\n"
    scene.guest.put(drop_ins.rules_path("app.service"), text)
    assert "unchanged" not in scene.output(f"alfwrapper protect app.service --allow {ALLOWED}")
    assert "alfwrapper@app.service.service" in scene.show("app.service", "Requires")
