"""Units, clients and users inside a guest, and their removal afterwards."""

import json
import shlex
import textwrap
from pathlib import Path

INSIDE = "/usr/local/lib/alfwrapper-tests"
PYTHON = "/usr/bin/python3 -IS"
EXAMPLES = "/usr/share/doc/alfwrapper/examples"
UNITS = "/etc/systemd/system"
HOOK = "TimeoutSec=10min\nExecStartPost=+alfwrapper attach --unit %n"
COMPANION = "[Unit]\nRequires=alfwrapper@%n.service\nAfter=alfwrapper@%n.service\n"
WITNESS = f"{PYTHON} {INSIDE}/witness.py"
LOG = "/run/witness.log"
PORT = 8080
ALLOWED, DENIED = "127.0.0.1", "127.0.0.2"
SERVED = f"hello, {ALLOWED}"

# The guest is SERVER to a network namespace called "far", which has all the other addresses of that /24.
SERVER = "192.0.2.1"
NETWORK = f"""
    ip netns add far
    ip link add near type veth peer name far netns far
    ip address add {SERVER}/24 dev near
    ip link set near up
    ip -n far link set far up
"""


def prepare(guest):
    """What all tests share: the programs in inside/, and two users. Only `admin` may use sudo."""
    folder = Path(__file__).with_name("inside")
    for program in (*folder.glob("*.py"), *folder.glob("*.c")):
        guest.put(f"{INSIDE}/{program.name}", program.read_text())
    guest.put("/etc/sudoers.d/admin", "admin ALL=(ALL) NOPASSWD: ALL\n", mode=0o440)
    guest.put(
        "/root/.ssh/config",
        "BatchMode yes\nStrictHostKeyChecking accept-new\nLogLevel ERROR\nKexAlgorithms curve25519-sha256\n",
    )
    guest.run("""
        for user in admin alice; do useradd --create-home --shell /bin/sh $user; done
        ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519
        cp /root/.ssh/id_ed25519.pub /root/.ssh/authorized_keys
        install -D -m 644 /root/.ssh/id_ed25519.pub /home/admin/.ssh/authorized_keys
    """)


class Scene:
    def __init__(self, guest):
        self.guest = guest
        self.run = guest.run
        self._cleanups = []
        self._units = {}

    def afterwards(self, script):
        self._cleanups.append(textwrap.dedent(script))

    def close(self):
        """systemd forgets a unit that has stopped, and load() deals with one that it has not."""
        stops = [f"systemctl stop {' '.join(self._units)}", "systemctl reset-failed"] if self._units else []
        # Another test's unit of the same name must not start with this one's rules.
        copies = [f"rm -rf /var/lib/alfwrapper/last-good/{unit.replace('@*', '@')}" for unit in self._units]
        copies.append("rm -rf /home/alice/.local/state/alfwrapper/last-good")
        script = "\n".join(["set +e", *stops, *reversed(self._cleanups), *copies])
        self.run(script, check=False)

    def output(self, script, **how):
        return self.run(script, **how).stdout.strip()

    def file(self, path, text, mode=0o644):
        self.guest.put(path, textwrap.dedent(text).lstrip("\n"), mode)
        self.afterwards(f"rm -f {path}")

    def stop_afterwards(self, *units):
        self._units.update(dict.fromkeys(shlex.quote(unit.replace("@.", "@*.")) for unit in units))

    def unit(self, name, text):
        """`name` may also be a drop-in's path below the units' folder."""
        self.file(f"{UNITS}/{name}", text)
        if "/" not in name:
            self.stop_afterwards(name)

    def web(self, rules=f"Allow={ALLOWED}", hook=HOOK, wrapper="alfwrapper run --", service="", log=LOG):
        """web.socket on PORT, and a web.service that notes in LOG whom it has met."""
        unlimited = "[Unit]\nStartLimitIntervalSec=0\n"
        section = f"[X-Alfwrapper]\n{rules}\n" if rules else ""
        install = "[Install]\nWantedBy=sockets.target\n"
        self.unit("web.socket", f"{unlimited}[Socket]\nListenStream={PORT}\n{hook}\n{section}{install}")
        self.unit("web.service", f"{unlimited}[Service]\nExecStart={wrapper} {WITNESS} {log}\n{service}\n")
        self.afterwards(f"rm -f {LOG}")
        self.load()

    def load(self):
        """systemd reads a unit on first use. Only one that it has already needs a reload, which is slow."""
        loaded = f"systemctl list-units --all --quiet {' '.join(self._units)}"
        self.run(f'[ -z "$({loaded})" ] || systemctl daemon-reload')

    def start(self, units, **how):
        self.load()
        return self.run(f"systemctl start {units}", **how)

    def witnessed(self):
        return self.output(f"touch {LOG}; cat {LOG}").split()

    def hammer(self, unit=""):
        """hammer.service connects to PORT from DENIED in a loop."""
        command = f"{PYTHON} {INSIDE}/hammer.py {DENIED} {PORT} /run/hammer.json"
        self.unit("hammer.service", f"[Service]\nType=notify\nExecStart={command}\n{unit}")

    def hammered(self):
        return json.loads(self.output("systemctl stop hammer.service; cat /run/hammer.json; rm /run/hammer.json"))

    def ask(self, *sources, port=PORT, protocol="tcp"):
        """For each source in turn, the answer's first line, or dropped, refused, reset, closed or unanswered."""
        return self.output(f"{PYTHON} {INSIDE}/ask.py {protocol} {port} {' '.join(sources)}", timeout=300).split("\n")

    def await_listener(self, port):
        self.run(f'until [ -n "$(ss -Hltn sport = :{port})" ]; do sleep 0.3; done', timeout=120)

    def assert_filtered(self, port=PORT):
        answers = self.ask(ALLOWED, DENIED, port=port)
        assert answers == [SERVED, "dropped"], answers

    def show(self, unit, name):
        return self.output(f"systemctl show --value --property={name} {unit}")

    def said(self):
        """What programs wrote to the journal lately."""
        return self.output("journalctl --sync; journalctl --boot --output=cat --lines=30 _TRANSPORT=stdout")

    def status(self, run=None):
        """The running filters, by name."""
        return {
            each["name"]: each for each in json.loads((run or self.run)("alfwrapper status --json").stdout)["filters"]
        }

    def network(self):
        self.afterwards("ip link delete near; ip netns delete far")
        self.run(NETWORK)

    def far(self, host, script, **how):
        """Run a script in the far namespace, whose only address is then 192.0.2.`host`."""
        move = f"ip -n far -4 address flush dev far; ip -n far address add 192.0.2.{host}/24 dev far"
        return self.run(f"{move}\nip netns exec far bash -ec {shlex.quote(textwrap.dedent(script))}", **how)

    def reach(self, host, *ports):
        """From that address of the far namespace: connected, refused or dropped, for each port."""
        return self.far(host, f"{PYTHON} {INSIDE}/reach.py {SERVER} {' '.join(map(str, ports))}").stdout.strip()

    def logs_in(self, host):
        """Whether ssh logs in from there. The only other outcome that it accepts is silence."""
        if self.reach(host, 22) == "dropped":
            return False
        assert self.output(f"ip netns exec far ssh {SERVER} 'echo $SSH_CLIENT'").startswith(f"192.0.2.{host} ")
        return True

    def as_alice(self, script, **how):
        become = (
            "setpriv --reuid=alice --regid=alice --init-groups --reset-env env XDG_RUNTIME_DIR=/run/user/$(id -u alice)"
        )
        return self.run(f"cd /home/alice; {become} bash -ec {shlex.quote(textwrap.dedent(script))}", **how)

    def broker(self):
        self.stop_afterwards("alfwrapper-broker.socket", "alfwrapper-broker.service")
        self.run("systemctl start alfwrapper-broker.socket")

    def forget_rules_afterwards(self):
        """For this scene's own units, which are stopped by then. It takes much less time than `protect --undo`."""
        self.afterwards(f"""
            systemctl stop 'alfwrapper-trial@*'
            rm -f {UNITS}/*.d/alfwrapper*.conf /var/lib/alfwrapper/kept-entries.sqlite
            rmdir {UNITS}/*.service.d {UNITS}/*.socket.d
        """)

    def protect_ssh(self, rules, unit="ssh.socket"):
        self.afterwards(f"alfwrapper protect --undo {unit}")
        self.run(f"alfwrapper protect {unit} {rules}", timeout=300)

    def await_trials(self):
        """Wait until no trial of `protect --try` is left."""
        listing = "systemctl list-units --quiet --state=active,deactivating 'alfwrapper-trial@*'"
        self.run(f'while [ -n "$({listing})" ]; do sleep 1; done', timeout=300)
