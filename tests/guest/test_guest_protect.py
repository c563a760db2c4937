"""`protect` on Debian's own sshd, with real logins."""

import pytest
from guest_scene import ALLOWED, SERVER, UNITS

FRIEND, STRANGER = 10, 11
RULES = f"--allow 192.0.2.{FRIEND}"
STATE = f"""
    find {UNITS} | sort
    systemctl cat ssh.socket ssh.service
    systemctl show --property=ActiveState,UnitFileState ssh.socket ssh.service
"""


@pytest.fixture(scope="module", autouse=True)
def network(shared_scene):
    shared_scene.network()


def assert_only_the_friend_logs_in(scene):
    assert scene.logs_in(FRIEND) and not scene.logs_in(STRANGER)


def test_only_the_allowed_address_logs_in_however_sshd_is_started(scene):
    scene.protect_ssh(RULES)
    assert_only_the_friend_logs_in(scene)
    for script in (
        "systemctl stop ssh.socket ssh.service; systemctl start ssh.service",
        "systemctl restart ssh.service",
    ):
        scene.run(script)
        assert_only_the_friend_logs_in(scene)
    scene.run(
        """
        invocation() { systemctl show --value --property=InvocationID ssh.service; }
        before=$(invocation)
        systemctl reload ssh.service
        until [ "$(invocation)" != "$before" ] && systemctl is-active ssh.service; do sleep 0.5; done
        """,
        timeout=60,
    )
    assert_only_the_friend_logs_in(scene)


def test_sshd_does_not_start_by_itself_when_the_rules_break(scene):
    scene.file("/etc/friends.txt", f"192.0.2.{FRIEND}\n")
    scene.protect_ssh("--allow-file /etc/friends.txt")
    assert_only_the_friend_logs_in(scene)
    scene.run("systemctl stop ssh.socket ssh.service; rm /etc/friends.txt")
    assert scene.run("systemctl start ssh.service", check=False).returncode
    assert scene.output("ss -Hltn sport = :22") == ""


def test_undo_restores_everything(scene):
    before = scene.output(STATE)
    scene.protect_ssh("--allow 192.0.2.99")
    scene.run(f"alfwrapper protect ssh.socket {RULES}")
    assert scene.logs_in(FRIEND)
    assert not scene.logs_in(99)
    scene.run("alfwrapper protect --undo ssh.socket")
    assert scene.output(STATE) == before
    assert scene.logs_in(STRANGER)


@pytest.mark.parametrize("login", [f"root@{SERVER}", f"admin@{SERVER} sudo"], ids=["root", "sudo"])
def test_it_refuses_to_lock_out_its_own_session(scene, login):
    before = scene.output(STATE)
    result = scene.far(STRANGER, f"ssh {login} alfwrapper protect ssh.socket {RULES}", check=False)
    assert result.returncode == 2 and f"lock out your SSH connection from 192.0.2.{STRANGER}" in result.stderr
    assert scene.output(STATE) == before


def test_it_refuses_to_move_sshd_from_the_port_of_its_own_session(scene):
    scene.afterwards("systemctl restart ssh.service")
    scene.file("/etc/ssh/sshd_config.d/port.conf", "Port 2222\n")
    scene.run("systemctl restart ssh.service")
    result = scene.far(FRIEND, f"ssh -p 2222 {SERVER} alfwrapper protect ssh.socket {RULES}", check=False)
    assert result.returncode == 2 and "ListenStream=2222" in result.stderr


def test_forced_it_locks_out_the_next_login_and_keeps_this_one(scene):
    scene.afterwards("alfwrapper protect --undo ssh.socket")
    result = scene.far(
        STRANGER, f"ssh admin@{SERVER} 'sudo alfwrapper protect ssh.socket --force {RULES} && echo alive'"
    )
    assert result.stdout.endswith("alive\n")
    assert_only_the_friend_logs_in(scene)


def test_failure_is_rolled_back_and_its_cause_is_named(scene):
    scene.file("/etc/broken.c", "int filter(struct __sk_buff *skb) { return undeclared; }\n")
    before = scene.output(STATE)
    result = scene.run("alfwrapper protect ssh.socket --filter /etc/broken.c", check=False)
    print(result.stderr)
    assert result.returncode == 2
    assert "broken.c:1" in result.stderr and "undeclared" in result.stderr and "all is back" in result.stderr
    assert scene.output(STATE) == before
    assert scene.logs_in(STRANGER)


def test_it_refuses_to_move_sshd_to_more_addresses(scene):
    scene.afterwards("systemctl restart ssh.service")
    scene.file("/etc/ssh/sshd_config.d/address.conf", "ListenAddress 127.0.0.1\n")
    scene.run("systemctl restart ssh.service")
    result = scene.run("alfwrapper protect ssh.socket --deny 192.0.2.99", check=False)
    assert result.returncode == 2 and "would move to all" in result.stderr


def test_it_names_a_drop_in_that_would_clear_its_rules_and_a_second_socket(scene):
    scene.unit("second.socket", "[Socket]\nListenStream=8099\nService=web.service\n")
    scene.web(rules="", hook="", wrapper="")
    scene.run("systemctl start web.socket second.socket")
    scene.file(f"{UNITS}/web.socket.d/later.conf", "[X-Alfwrapper]\nAllow=\nAllow=any\n")
    protect = f"alfwrapper protect web.socket --allow {ALLOWED}"
    assert "later.conf:2: this would clear" in scene.run(protect, check=False).stderr
    scene.run(f"rm {UNITS}/web.socket.d/later.conf")
    assert "second.socket also leads to web.service" in scene.run(protect, timeout=300).stderr
    scene.run("alfwrapper protect --undo web.socket; systemctl is-active second.socket")
