"""What a bare name means to the verbs that read a unit's files."""

from alfwrapper.systemd import search

SOCKET = "[Socket]\nListenStream=80\n"
HOOK = "ExecStartPost=+alfwrapper attach --unit %n\n"
SERVICE = "[Service]\nExecStart=/bin/true\n"
COMPANION = "[Unit]\nRequires=alfwrapper@%n.service\nAfter=alfwrapper@%n.service\n"


def test_bare_name_means_the_service_unless_only_the_socket_has_rules(lab, etc):
    def rules():
        return lab.ok("check", "--unit", "web").splitlines()[0]

    assert "web.service: no such unit" in lab.fails("check", "--unit", "web")
    etc("systemd/system/web.socket", f"{SOCKET}{HOOK}[X-Alfwrapper]\nAllow=10.0.0.1\n")
    assert rules() == "Allow=10.0.0.1"
    etc("systemd/system/web.service", SERVICE)
    assert rules() == "Allow=10.0.0.1"
    etc("systemd/system/web.service", f"{COMPANION}{SERVICE}[X-Alfwrapper]\nAllow=10.0.0.2\n")
    assert rules() == "Allow=10.0.0.2"
    etc("systemd/system/web.socket", "[Socket]\nListenStream=/run/web\n")
    assert rules() == "Allow=10.0.0.2" and lab.ok("explain", "10.0.0.2", "--unit", "web").startswith("pass")


def test_stopped_instances_are_found_by_the_file_that_their_template_asserts(lab, etc):
    etc("systemd/system/db@.service", f"[Unit]\nAssertPathExists=/etc/db/%I/db.conf\n{SERVICE}")
    for cluster in ("15/main", "17/my-test"):
        etc(f"db/{cluster}/db.conf", "")
    assert sorted(search.instances_of("db.service")) == ["db@15-main.service", "db@17-my-test.service"]
    assert search.instances_of("other.service") == []
