"""Every command works beside 1,000 filters, under the usual limit of 1,024 descriptors."""

import json
import subprocess

from lab import PYTHON, dropped, served

COUNT = 1000
LIMITED = {"before": ["prlimit", "--nofile=1024"]}
# One process loads them all, which is much quicker than starting 1,000.
LOAD = f"""
import socket, sys
from alfwrapper.bpf.loader import Loader
from alfwrapper.kernel import sockets
from alfwrapper.enforce import metadata
from alfwrapper.systemd.origin import Origin
origin, loader, listeners = Origin([("AllowFile", "list")], sys.argv[1]), Loader(0), []
image = metadata.image(origin.read(), origin, "")
for number in range({COUNT}):
    listeners.append(sock := socket.create_server(("", 10000 + number)))
    loaded = loader.create(f"f{{number}}", [], ["tcp"], [sock], image.pages)
    image.write(loaded["table"])
    sock.setsockopt(socket.SOL_SOCKET, sockets.SO_ATTACH_BPF, loaded.programs["tcp"].fd)
print("ready", flush=True)
sys.stdin.read()
"""


def test_every_command_works_beside_1000_filters(lab, etc):
    def ok(*words):
        return lab.ok(*words, **LIMITED)

    lab.write("list", "127.0.0.2")
    command = ["prlimit", "--nofile=2048", PYTHON, "-c", LOAD, lab.folder]
    holder = lab.popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout.readline() == "ready\n"
    lab.serve("--allow-file", "list", **LIMITED)
    assert len(json.loads(ok("status", "--json"))["filters"]) == COUNT + 1
    assert ok("audit").count(" filtered ") == COUNT + 2
    lab.write("list", "127.0.0.3")
    assert ok("reload", "--all").count("reloaded") == COUNT + 1
    assert served("127.0.0.3") and dropped("127.0.0.2") and dropped("127.0.0.2", 10000 + COUNT - 1)
    ok("allow", "web", "127.0.0.4")
    ok("deny", "web", "127.0.0.3", "--kill")
    assert served("127.0.0.4") and dropped("127.0.0.3")
    ok("forget", "web", "127.0.0.3")
    assert ok("explain", "127.0.0.3", "--name", "web").startswith("pass")
    ok("reload", "web")
    ok("watch", "web", "--for", "100ms")
    ok("update")
    ok("attach", "--cgroup", lab.cgroup(), "--name", "batch", "--allow", "::1")
    ok("detach", "batch")
    lab.neighbour()
    ok("xdp", "attach", "veth0", "--deny", "10.1.0.2")
    ok("xdp", "detach", "veth0")
    assert "no such filter" in lab.fails("status", "nothing", **LIMITED)
