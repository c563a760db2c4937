"""A lab whose programs all run in one leaf cgroup, which stands for a machine. Clients come from a neighbour."""

import json
import subprocess

from lab import PYTHON, ROOT, client, dropped, inside, served, sh

V4, V6 = ("10.1.0.2", "10.1.0.1"), ("fd01::2", "fd01::1")
OTHER4, OTHER6 = ("10.1.0.3", "10.1.0.1"), ("fd01::3", "fd01::1")

# It reads Python statements, and answers each with the JSON of `result`.
_AGENT = """
import json, socket, sys, threading
def listen(port, udp=False, host="::"):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    sock = socket.socket(family, socket.SOCK_DGRAM if udp else socket.SOCK_STREAM)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind((host, port))
    def echo(connection):
        while data := connection.recv(100):
            connection.send(data)
    def serve():
        while udp:
            sock.sendto(*sock.recvfrom(100))
        while True:
            threading.Thread(target=echo, args=[sock.accept()[0]], daemon=True).start()
    udp or sock.listen()
    threading.Thread(target=serve, daemon=True).start()
    return sock
def heard(sock, wait=5):
    sock.settimeout(wait)
    try:
        return sock.recv(100).decode()
    except TimeoutError:
        return None
for line in sys.stdin:
    result = None
    exec(json.loads(line))
    print(json.dumps(result), flush=True)
"""


class Agent:
    """A process in a cgroup that does as it is told."""

    def __init__(self, lab, cgroup, before=()):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = lab.popen([*inside(cgroup), *before, PYTHON, "-IS", "-c", _AGENT], **pipes)

    def __call__(self, statement):
        print(json.dumps(statement), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def listen(self, *ports):
        for port in ports:
            self(f"listen({port}); listen({port}, True)")
        return self


class MachineLab:
    def __init__(self, lab):
        self.lab, self.root, self.far = lab, lab.cgroup(), lab.neighbour()
        sh("mount -t bpf bpf /sys/fs/bpf")
        lab.callback(sh, "umount /sys/fs/bpf")
        lab.callback(sh, "rm -rf /var/lib/alfwrapper/last-good/machine /var/lib/alfwrapper/kept-entries.*")
        self.shell = self.cgroup("shell")
        self.how = {"before": inside(self.shell)}

    def cgroup(self, name):
        (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.root / name

    def agent(self, name="by-hand", before=()):
        return Agent(self.lab, self.cgroup(name), before)

    def write(self, rules):
        return self.lab.write("machine.rules", f"[X-Alfwrapper]\n{rules}\n")

    def attach(self, caution, **how):
        """Gives what it said, and its exit status."""
        program = [PYTHON, ROOT / "tests/on_a_leaf.py", self.root, self.lab.folder / "machine.rules", caution]
        process = self.lab.popen([*inside(self.shell), *program], stderr=subprocess.PIPE, **how)
        return process.communicate(timeout=300)[1], process.returncode

    def close(self, rules=""):
        self.write(rules)
        said, status = self.attach("TYPED")
        assert status == 0, said

    def ok(self, *words, **how):
        return self.lab.ok(*words, **self.how, **how)

    def fails(self, *words, **how):
        return self.lab.fails(*words, **self.how, **how)

    def reload(self, rules, *words):
        self.write(rules)
        self.ok("reload", "machine", *words)

    def reaches(self, port, route=V4, udp=False):
        """False only if a filter has counted the drop."""
        with self.far.entered():
            return not dropped(route[0], port, udp, route[1])

    def reached(self, *ports, routes=(V4, V6)):
        """Those that answer. TCP and UDP must agree, and so must the routes."""
        found = {port: {self.reaches(port, route, udp) for route in routes for udp in (False, True)} for port in ports}
        assert all(len(answers) == 1 for answers in found.values()), found
        return [port for port, answers in found.items() if True in answers]

    def answers(self, port, route=V4, udp=False, wait=5):
        with self.far.entered():
            return served(route[0], port, udp, route[1], wait)

    def far_socket(self, host=V4[0], port=0):
        with self.far.entered():
            sock = self.lab.enter_context(client(host, True, port))
        sock.settimeout(5)
        return sock

    def audit(self):
        listeners = json.loads(self.lab.run("audit", "--json", **self.how).stdout)["listeners"]
        return {each["address"]: each["state"] for each in listeners}
