"""The only code that imports BCC. It runs in a process of its own: LLVM is large, and prints where it likes."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any, Callable

from ...kernel.bpf import CALL, INSTRUCTION, OWN_FUNCTION, Map
from . import FIRST_STEP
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


def _linked(function: Callable[[str], bytes]) -> bytearray:
    """The entry function, followed by the steps that it calls. filters/stock/steps.h says why."""
    code, places = bytearray(function("filter")), {}
    at = -8
    while (at := at + 8) < len(code):  # It grows, and a step may call another.
        operation, registers, _, helper = INSTRUCTION.unpack_from(code, at)
        if (operation, registers) == (CALL, 0) and helper >= FIRST_STEP:
            if helper not in places:
                places[helper] = len(code)
                code += function(f"alf_step_{helper - FIRST_STEP}")
            INSTRUCTION.pack_into(code, at, CALL, OWN_FUNCTION, 0, (places[helper] - at) // 8 - 1)
    return code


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
    module = lib.bpf_module_create_c_from_string(code, _DEBUG_SOURCE if "lines" in sys.argv else 0, None, 0, True, None)
    if not module:
        return 1

    def function(name: str) -> bytes:
        start = lib.bpf_function_start(module, name.encode())
        return bytes(bcc.ct.string_at(start, lib.bpf_function_size(module, name.encode()))) if start else b""

    if not (instructions := _linked(function)):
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
    uses = []
    for at in range(0, len(instructions), 8):
        operation, registers, _, fd = INSTRUCTION.unpack_from(instructions, at)
        if operation == _LOAD_64 and registers >> 4 == _MAP_FD:
            if fd not in names:
                print("error: a map is used that the filter does not declare")
                return 1
            uses.append((at, names[fd]))
            instructions[at + 4 : at + 8] = bytes(4)
    with open("result.json", "w") as file:
        json.dump({"code": instructions.hex(), "maps": maps, "uses": uses}, file)
    return 0
