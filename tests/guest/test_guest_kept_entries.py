"""Kept entries end with the rules that `protect` added."""

import pytest
from guest_scene import ALLOWED, DENIED, INSIDE, PORT, PYTHON, SERVED


@pytest.mark.only_on("debian12")
def test_kept_entries_do_not_return_with_the_protect_after_an_undo(scene):
    scene.unit("app.service", f"[Service]\nType=notify\nExecStart={PYTHON} {INSIDE}/greeter.py {PORT}\n")
    scene.forget_rules_afterwards()
    protect = f"alfwrapper protect app.service --allow {ALLOWED}"
    scene.start("app.service")
    scene.run(f"{protect}; alfwrapper deny app {ALLOWED}; alfwrapper allow app {DENIED} --keep", timeout=400)
    assert scene.ask(ALLOWED, DENIED) == ["dropped", f"hello, {DENIED}"]
    scene.run(f"alfwrapper protect --undo app.service; {protect}", timeout=400)
    assert scene.ask(ALLOWED, DENIED) == [SERVED, "dropped"]
