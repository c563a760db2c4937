"""An sshd that opens to any of three kinds of knock, and a real login by each."""

from guest_scene import SERVER

KEY = "/etc/alfwrapper/laptop.key"
SEQUENCE, SOURCE_PORTS = "7000,8000:udp,9000", "4001,4002,4003"
RULES = f"--knock-key {KEY} --knock {SEQUENCE} --knock-source-ports {SOURCE_PORTS}"
PROXY = f"-o ProxyCommand='alfwrapper knock %h %p --key {KEY} --connect --timeout 60s'"
LOGINS = {
    "signed": f"ssh {PROXY} {SERVER}",
    "stock knock client": f"knock {SERVER} {SEQUENCE.replace(',', ' ')}; ssh -o ConnectTimeout=60 {SERVER}",
    "source ports": f"alfwrapper knock {SERVER} 22 --source-ports {SOURCE_PORTS} >&2; ssh {SERVER}",
}


def make_key(scene):
    scene.afterwards(f"rm {KEY}")
    scene.run(f"alfwrapper keygen {KEY}")


def assert_login_needs_the_knock(scene, kind):
    host = 20 + list(LOGINS).index(kind)
    assert not scene.logs_in(host)
    assert scene.far(host, f"{LOGINS[kind]} 'echo $SSH_CLIENT'").stdout.startswith(f"192.0.2.{host} ")
    assert not scene.logs_in(29)
