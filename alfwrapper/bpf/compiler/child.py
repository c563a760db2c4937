"""The only code that imports BCC. It runs in a process of its own: LLVM is large, and prints where it likes."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

from ...kernel.bpf import INSTRUCTION, Map
from .. import linker
from .headers import KERNEL_TREE

NO_BCC, NO_ENTRY = 3, 4
_DEBUG_SOURCE = 8
_LOAD_64, _MAP_FD = 0x18, 1


def find_bcc() -> importlib.machinery.ModuleSpec | None:
    """The distribution's BCC, also from a venv or another Python. PyPI's `bcc` is something else."""
    version = f"python{sys.version_info[0]}.{sys.version_info[1]}"
    for place in (
        "/usr/lib/python3/dist-packages",
        *(f"/usr/{lib}/{version}/site-packages" for lib in ("lib", "lib64")),
    ):
        if os.path.exists(f"{place}/bcc/libbcc.py"):
            return importlib.machinery.PathFinder.find_spec("bcc", [place])
    return None


def _import_bcc() -> Any:
    spec = find_bcc()
    if spec is None or spec.loader is None:
        raise ImportError("not installed")
    sys.modules["bcc"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main() -> int:
    """Compiles filter.c in the working directory into result.json."""
    for name, text in KERNEL_TREE.items():
        os.makedirs(os.path.dirname(f"kernel/{name}"), exist_ok=True)
        with open(f"kernel/{name}", "w") as file:
            file.write(text)
    os.environ["BCC_KERNEL_SOURCE"] = os.path.abspath("kernel")
    try:
        bcc = _import_bcc()
    except (ImportError, OSError) as error:
        print(error)
        return NO_BCC
    with open("filter.c", "rb") as source:
        code = source.read()
    lib = bcc.libbcc.lib
    steps = linker.step_numbers(code.decode())
    flags = (bcc.ct.c_char_p * len(steps))(*(f"-DALF_STEP_{name}={number}".encode() for name, number in steps.items()))
    debug = _DEBUG_SOURCE if "lines" in sys.argv else 0
    module = lib.bpf_module_create_c_from_string(code, debug, flags, len(flags), True, None)
    if not module:
        return 1

    functions = {}
    for number in range(lib.bpf_num_functions(module)):
        name = lib.bpf_function_name(module, number)
        start, size = lib.bpf_function_start(module, name), lib.bpf_function_size(module, name)
        functions[name.decode()] = bytes(bcc.ct.string_at(start, size))
    if "filter" not in functions:
        return NO_ENTRY

    maps, names = {}, {}
    lib.bpf_num_tables.argtypes = [bcc.ct.c_void_p]
    lib.bpf_table_name.argtypes = [bcc.ct.c_void_p, bcc.ct.c_size_t]
    lib.bpf_table_name.restype = bcc.ct.c_char_p
    for number in range(lib.bpf_num_tables(module)):
        name = lib.bpf_table_name(module, number)
        fd = lib.bpf_table_fd(module, name)
        names[fd] = name.decode()
        types = [
            json.loads(describe(module, name) or '""') for describe in (lib.bpf_table_key_desc, lib.bpf_table_leaf_desc)
        ]
        maps[name.decode()] = [Map(os.dup(fd)).shape, *types]
    programs = {}
    for entry in (name for name in functions if name == "filter" or name.startswith("alf_entry_")):
        instructions, uses = linker.link(functions, entry, steps), []
        for at in range(0, len(instructions), 8):
            operation, registers, _, fd = INSTRUCTION.unpack_from(instructions, at)
            if operation == _LOAD_64 and registers >> 4 == _MAP_FD:
                if fd not in names:
                    print("error: a map is used that the filter does not declare")
                    return 1
                uses.append((at, names[fd]))
                instructions[at + 4 : at + 8] = bytes(4)
        programs[entry] = {"code": instructions.hex(), "uses": uses}
    with open("result.json", "w") as file:
        json.dump({"programs": programs, "maps": maps}, file)
    return 0
