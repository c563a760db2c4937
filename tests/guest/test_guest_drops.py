"""Log= with the real journal, and Reject= from a keeper that a service's companion has started."""

import json

import pytest
from guest_scene import ALLOWED, COMPANION, DENIED, INSIDE, PORT, PYTHON, SERVED


@pytest.mark.only_on("debian13")
def test_refused_client_is_found_in_the_journal_after_its_service_has_stopped(scene):
    rules = f"[X-Alfwrapper]\nAllow={ALLOWED}\nLog=yes\nReject=yes\n"
    scene.unit("logged.service", f"{COMPANION}[Service]\nExecStart={PYTHON} {INSIDE}/greeter.py {PORT}\n{rules}")
    scene.start("logged.service")
    scene.await_listener(PORT)
    assert scene.ask(ALLOWED, DENIED) == [SERVED, "refused"]
    search = f"journalctl --quiet --system --output=json ALFWRAPPER_UNIT=logged.service --grep {DENIED}"
    found = scene.output(f"systemctl stop logged.service; until {search}; do sleep 0.5; done", timeout=60)
    entry = json.loads(found)
    why = f"drop unlisted to port {PORT}:tcp because no rule allows it"
    assert entry["MESSAGE"] == f"logged.service: from {DENIED} on lo: {why}"
    assert (entry["SYSLOG_IDENTIFIER"], entry["ALFWRAPPER_SOURCE"]) == ("alfwrapper", DENIED)
    scene.run(f"while [ -e /proc/{entry['_PID']} ]; do sleep 0.5; done", timeout=60)
