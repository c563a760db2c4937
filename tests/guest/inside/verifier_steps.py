"""Usage: verifier_steps.py  Loads the largest filters, and prints how many steps the verifier took for each."""

import struct

from alfwrapper.bpf.loader import Loader
from alfwrapper.kernel import bpf, privileges
from alfwrapper.rules.table import KINDS

for loader_name in ("root", "broker"):
    if loader_name == "broker":
        privileges.set_capabilities(privileges.BPF | privileges.NET_ADMIN, *privileges.capabilities()[1:])
    loader = Loader(0)
    loaded = loader.create("largest", list(KINDS), ["udp", "cgroup"], [], 1)
    programs = {"udp": loaded.programs["udp"], **loader.cgroup_programs(loaded)}
    for variant, program in programs.items():
        print(loader_name, variant, *struct.unpack_from("=216xI", bpf._info(program.fd, bytes(220))))
