"""What `protect` leaves when it is killed halfway, and what finishes it."""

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
KILLED_AFTER_SYSTEMCTL = """
    import os, subprocess, sys
    from alfwrapper.cli import main
    os.setsid()
    verb, first, run = sys.argv.pop(1), os.getpid(), subprocess.run
    def run_and_die(command, **how):
        done = run(command, **how)
        if verb in command and os.getpid() == first:
            os.killpg(first, 9)
        return done
    subprocess.run = run_and_die
    main()
"""


def killed_after(scene, verb, words):
    """Kills the process group of `protect` once it has run that verb of systemctl, and waits for its lock."""
    scene.file("/run/killed.py", KILLED_AFTER_SYSTEMCTL)
    scene.run(f"""
        python3 -I /run/killed.py {verb} protect {words} || status=$?
        test $status = 137
        flock /run/alfwrapper/protect.lock true
    """)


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


def test_units_that_a_killed_protect_has_stopped_start_again(scene):
    scene.web(rules="", hook="", wrapper="")
    scene.forget_rules_afterwards()
    scene.run("systemctl start web.socket")
    killed_after(scene, "stop", f"web.socket --allow {ALLOWED}")
    scene.assert_filtered()


def test_a_killed_undo_is_finished_by_the_next_one_and_leaves_nothing_stopped(half_protected):
    half_protected.run(f"alfwrapper deny web {BANNED}")
    killed_after(half_protected, "daemon-reload", "--undo web.service")
    half_protected.assert_filtered()
    killed_after(half_protected, "stop", "--undo web")
    assert half_protected.ask(DENIED, BANNED) == [f"hello, {DENIED}", f"hello, {BANNED}"]
    assert "web.service" in half_protected.output("alfwrapper protect --undo --all")
    assert "no drop-in" in half_protected.run("alfwrapper protect --undo web.service", check=False).stderr
    half_protected.run(f"alfwrapper protect web --allow {BANNED}")
    assert half_protected.ask(DENIED, BANNED) == ["dropped", f"hello, {BANNED}"], "the kept ban has returned"
