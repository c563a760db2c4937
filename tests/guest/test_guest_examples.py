"""Each example works as the package installs it. The one for users is in test_guest_without_root.py."""

import pytest
from guest_scene import ALLOWED, DENIED, EXAMPLES, INSIDE, PYTHON, SERVED, UNITS

pytestmark = pytest.mark.only_on("debian13")


def start(scene, folder, unit):
    names = scene.output(f"cd {EXAMPLES}/{folder}; ls | grep -E '[.](socket|service)$'").split()
    scene.stop_afterwards(*names)
    scene.afterwards(f"cd {UNITS}; rm {' '.join(names)}")
    scene.run(f"cd {EXAMPLES}/{folder}; cp {' '.join(names)} {UNITS}")
    scene.start(unit)


def test_python_service_gets_a_filtered_socket_from_listen_fds(scene):
    start(scene, "python-service", "greeter.socket")
    assert scene.ask(DENIED, ALLOWED, "::1", port=8001) == ["dropped", SERVED, "hello, ::1"]


def test_denied_client_starts_no_instance(scene):
    start(scene, "per-connection", "daytime.socket")
    denied, allowed = scene.ask(DENIED, ALLOWED, port=8002)
    assert denied == "dropped" and "UTC" in allowed
    assert scene.show("daytime.socket", "NAccepted") == "1"


def test_denied_datagram_starts_no_service(scene):
    start(scene, "udp-service", "echo.socket")
    assert scene.ask(DENIED, port=8003, protocol="udp-briefly") == ["unanswered"]
    assert scene.show("echo.service", "ActiveState") == "inactive"
    assert scene.ask(ALLOWED, port=8003, protocol="udp") == ["ping"]


def test_unmodified_server_is_reached_only_through_the_filter(scene):
    start(scene, "unmodified-server", "files.socket")
    assert scene.ask(ALLOWED, DENIED, port=8004, protocol="http") == ["HTTP/1.0 200 OK", "dropped"]
    assert scene.ask(ALLOWED, port=8000) == ["refused"]


def test_own_filter_takes_its_value_from_the_unit(scene):
    start(scene, "own-filter", "neighbours.socket")
    assert scene.ask(f"{ALLOWED},255", f"{ALLOWED},254", port=8005) == [SERVED, "dropped"]


@pytest.mark.only_on("debian12")
def test_service_listens_with_cap_bpf_and_does_not_keep_it(scene):
    start(scene, "no-socket-unit", "standalone.service")
    scene.run(f'while [ "$({PYTHON} {INSIDE}/ask.py tcp 8007 {ALLOWED})" = refused ]; do sleep 1; done')
    scene.assert_filtered(port=8007)
    held = scene.output(f"grep -E '^Cap(Prm|Eff|Amb)' /proc/{scene.show('standalone.service', 'MainPID')}/status")
    assert [int(value, 16) for value in held.split()[1::2]] == [0, 0, 0]
