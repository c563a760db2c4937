"""fail2ban on a protected service."""

import pytest
from guest_scene import ALLOWED, DENIED

JAIL = """
enabled = true
filter = sshd
logpath = /run/jails.log
backend = polling
ignoreself = false
action = alfwrapper[target=nginx]
"""


@pytest.mark.only_on("debian13")
def test_long_ban_outlasts_the_short_ones_end_and_a_restart(scene):
    def answers():
        return scene.ask(ALLOWED, DENIED, port=80, protocol="http")

    def tags():
        return [row["tags"] for row in scene.status()["nginx"]["live"]]

    scene.file("/run/jails.log", "")
    jails = f"[sshd]\nenabled = false\n[short]{JAIL}bantime = 5\n[long]{JAIL}bantime = 5h\n"
    scene.file("/etc/fail2ban/jail.d/two.local", jails)
    scene.stop_afterwards("fail2ban.service", "nginx.service")
    scene.afterwards("""
        alfwrapper protect --undo nginx.service
        rm -f /var/lib/alfwrapper/kept-entries.sqlite /var/lib/fail2ban/*.sqlite3 /var/log/fail2ban.log
    """)
    scene.run(
        f"""
        systemctl start nginx.service fail2ban.service
        alfwrapper protect nginx.service --allow localhost
        until fail2ban-client set long banip {DENIED}; do sleep 1; done
        fail2ban-client set short banip {DENIED}
        until grep -q 'short.*Unban' /var/log/fail2ban.log; do sleep 1; done
        """,
        timeout=400,
    )
    assert any(tags() == [["fail2ban-long"]] for _ in range(20))
    assert answers() == ["HTTP/1.1 200 OK", "dropped"]
    scene.run("systemctl restart nginx.service", timeout=300)
    assert answers() == ["HTTP/1.1 200 OK", "dropped"]
    scene.run(f"fail2ban-client set long unbanip {DENIED}")
    assert answers() == ["HTTP/1.1 200 OK"] * 2
    assert "ERROR" not in scene.output("cat /var/log/fail2ban.log")
