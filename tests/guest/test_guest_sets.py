"""Sets under systemd: shared by services, and kept current by the shipped timer in its sandbox."""

import json

import pytest
from guest_scene import HOOK, INSIDE, PYTHON, WITNESS

SETS, FEED = "/etc/alfwrapper/sets", "/run/feed"
STATUS = f"{FEED}/status"
TRUSTED, OLD_OFFICE, NEW_OFFICE, OLD_HOME, NEW_HOME, LISTED, LISTED_LATER, STRANGER = (
    f"127.0.0.{host}" for host in range(10, 18)
)
SERVICES = {
    "one": (8081, "Allow=@office"),
    "two": (8082, "Allow=@office @home"),
    "three": (8083, "Trust=@office\nDeny=@feed\nRate=2/h"),
}


def publish(scene, body, status="200 OK", missing=0):
    scene.guest.put(f"{FEED}/response", f"HTTP/1.0 {status}\r\nContent-Length: {len(body) + missing}\r\n\r\n{body}")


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
def test_sets_are_shared_updated_by_the_timer_and_outranked_by_trust(scene):
    scene.afterwards(f"rm -rf {FEED} /var/lib/alfwrapper/sets; sed -i /home.example/d /etc/hosts")
    scene.file(f"{SETS}/office.set", f"[Set]\nAddress={TRUSTED} {OLD_OFFICE}\n")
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
    publish(scene, json.dumps({"bad": [TRUSTED, LISTED], "good": [STRANGER]}))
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
        for name in one two three; do systemctl start $name.socket; done
        """,
    )

    # The feed, a ban and the rate limit all stand against the trusted address.
    scene.run(f"alfwrapper deny three {TRUSTED}")
    assert passes(scene, "three", *[TRUSTED] * 4, LISTED, LISTED_LATER) == [True] * 4 + [False, True]
    assert passes(scene, "three", *[NEW_OFFICE] * 3) == [True, True, False]

    # One edit changes all three services.
    assert passes(scene, "one", OLD_OFFICE, NEW_OFFICE) == [True, False]
    assert passes(scene, "two", OLD_OFFICE, NEW_OFFICE, OLD_HOME, NEW_HOME) == [True, False, True, False]
    scene.run(f"sed -i s/{OLD_OFFICE}/{NEW_OFFICE}/ {SETS}/office.set; alfwrapper reload --all", timeout=300)
    assert passes(scene, "one", OLD_OFFICE, NEW_OFFICE) == passes(scene, "two", OLD_OFFICE, NEW_OFFICE) == [False, True]
    assert passes(scene, "three", NEW_OFFICE) == [True]

    # The timer follows the feed and the host name.
    publish(scene, json.dumps({"bad": [TRUSTED, LISTED_LATER], "good": [STRANGER]}))
    scene.run(f"sed -i s/{OLD_HOME}/{NEW_HOME}/ /etc/hosts")
    assert run_timer(scene) == "0", scene.said()
    assert passes(scene, "two", OLD_HOME, NEW_HOME, STRANGER) == [True, True, False]  # The old one stays for a while.
    assert passes(scene, "three", LISTED, LISTED_LATER, TRUSTED) == [True, False, True]

    # A broken feed changes no verdict. The cut-off body would be a valid list if its length were not checked.
    other_list = json.dumps({"bad": [TRUSTED, STRANGER]})
    for response, cause in [
        (("<h1>Back soon</h1>", "503 Busy"), "answered 503"),
        ((other_list, "200 OK", 9), "cut off"),
    ]:
        publish(scene, *response)
        assert run_timer(scene) == "1", scene.said()
        assert passes(scene, "three", STRANGER, LISTED_LATER, TRUSTED) == [True, False, True]
        assert cause in scene.run("alfwrapper status three", check=False).stdout
