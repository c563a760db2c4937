"""Usage: verifier_steps.py COUNT  Loads the largest filters and so many others, and prints the verifier's steps."""

import random
import struct
import sys

from alfwrapper.bpf.loader import Loader
from alfwrapper.kernel import bpf, privileges
from alfwrapper.rules.table import KINDS


def steps(program):
    return struct.unpack_from("=216xI", bpf._info(program.fd, bytes(220)))[0]


for loader_name in ("root", "broker"):
    if loader_name == "broker":
        privileges.set_capabilities(privileges.BPF | privileges.NET_ADMIN, *privileges.capabilities()[1:])
    loader = Loader(0)
    loaded = loader.create("largest", list(KINDS), ["udp", "cgroup"], [], 1)
    programs = {"udp": loaded.programs["udp"], **loader.cgroup_programs(loaded)}
    for variant, program in programs.items():
        print(loader_name, variant, steps(program))
    if loader_name == "root":
        kinds = ["machine", *(kind for kind in KINDS if kind != "outgoing")]
        loaded = loader.create("machine", kinds, ["cgroup"], [], 1)
        print("machine ingress", steps(loader.cgroup_programs(loaded)["ingress"]))
        print("machine lookup", steps(loader.program(loaded, "lookup")))

chance = random.Random(0)
for _ in range(int(sys.argv[1])):
    loaded = loader.create("sample", [kind for kind in KINDS if chance.random() < 0.5], ["tcp", "cgroup"], [], 1)
    for variant, program in ("tcp", loaded.programs["tcp"]), ("ingress", loader.cgroup_programs(loaded)["ingress"]):
        print("sample", variant, steps(program))
