"""Sets under systemd: the shipped timer keeps them current from its sandbox."""

import json

import pytest
from guest_scene import HOOK, INSIDE, PYTHON, WITNESS

SETS, FEED = "/etc/alfwrapper/sets", "/run/feed"
STATUS = f"{FEED}/status"
OLD_HOME, NEW_HOME, LISTED, LISTED_LATER, STRANGER = (f"127.0.0.{host}" for host in range(10, 15))
SERVICES = {"private": (8081, "Allow=@home"), "public": (8082, "Deny=@feed")}


def publish(scene, body, status="200 OK"):
    scene.guest.put(f"{FEED}/response", f"HTTP/1.0 {status}\r\nContent-Length: {len(body)}\r\n\r\n{body}")


def passes(scene, name, *sources):
    answers = scene.ask(*sources, port=SERVICES[name][0])
    assert all(answer in ("dropped", f"hello, {source}") for answer, source in zip(answers, sources)), answers
    return [answer != "dropped" for answer in answers]


def run_timer(scene):
    """Lets the timer start one update, and gives that update's exit status."""
    return scene.output(
        f"""
        rm -f {STATUS}
        systemctl start alfwrapper-update.timer
        until [ -s {STATUS} ]; do sleep 0.5; done
        cat {STATUS}
        systemctl stop alfwrapper-update.timer
        """,
        timeout=400,
    )


@pytest.mark.only_on("debian13")
def test_timer_follows_a_feed_and_a_host_name_and_fails_on_a_broken_feed(scene):
    scene.afterwards(f"rm -rf {FEED} /var/lib/alfwrapper/sets; sed -i /home.example/d /etc/hosts")
    scene.file(f"{SETS}/home.set", "[Set]\nHost=home.example\nRefresh=1s\n")
    scene.file(f"{SETS}/feed.set", "[Set]\nURL=https://127.0.0.1:8443/\nSelect=bad\nRefresh=1s\n")
    scene.unit("feed.service", f"[Service]\nExecStart={PYTHON} {INSIDE}/feed_server.py {FEED}\n")
    scene.unit(
        "alfwrapper-update.service.d/test.conf",
        f"""
        [Service]
        Environment=SSL_CERT_FILE={FEED}/cert.pem
        ReadWritePaths={FEED}
        ExecStopPost=sh -c 'echo $$EXIT_STATUS > {STATUS}'
        """,
    )
    scene.unit("alfwrapper-update.timer.d/soon.conf", "[Timer]\nOnActiveSec=1s\nAccuracySec=1ms\n")
    scene.stop_afterwards("alfwrapper-update.timer", "alfwrapper-update.service")
    for name, (port, rules) in SERVICES.items():
        scene.unit(f"{name}.socket", f"[Socket]\nListenStream={port}\n{HOOK}\n[X-Alfwrapper]\n{rules}\n")
        scene.unit(f"{name}.service", f"[Service]\nExecStart={WITNESS}\n")
    publish(scene, json.dumps({"bad": [LISTED], "good": [STRANGER]}))
    scene.run(
        f"""
        echo {OLD_HOME} home.example >> /etc/hosts
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=feed \
            -addext subjectAltName=IP:127.0.0.1 -keyout {FEED}/key.pem -out {FEED}/cert.pem
        systemctl stop alfwrapper-update.timer alfwrapper-update.service
        systemctl daemon-reload
        systemctl start feed.service
        until [ -e {FEED}/ready ]; do sleep 0.2; done
        SSL_CERT_FILE={FEED}/cert.pem alfwrapper update feed home
        systemctl start private.socket public.socket
        """,
    )
    assert passes(scene, "private", OLD_HOME, NEW_HOME) == [True, False]
    assert passes(scene, "public", LISTED, LISTED_LATER) == [False, True]

    publish(scene, json.dumps({"bad": [LISTED_LATER], "good": [STRANGER]}))
    scene.run(f"sed -i s/{OLD_HOME}/{NEW_HOME}/ /etc/hosts")
    assert run_timer(scene) == "0", scene.said()
    # The old address stays for a while.
    assert passes(scene, "private", OLD_HOME, NEW_HOME, STRANGER) == [True, True, False]
    assert passes(scene, "public", LISTED, LISTED_LATER) == [True, False]

    publish(scene, "<h1>Back soon</h1>", "503 Busy")
    assert run_timer(scene) == "1", scene.said()
    assert passes(scene, "public", STRANGER, LISTED_LATER) == [True, False]
    assert "answered 503" in scene.run("alfwrapper status public", check=False).stdout
