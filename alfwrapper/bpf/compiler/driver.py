"""Runs the compiler's process, and reduces its errors and the verifier's to a few lines."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import tempfile

from ...errors import CompileError, Error
from ...files import shipped
from . import child
from .source import Source

_TIMEOUT = 300
_MISSING_RETURN = "[-Wreturn-type]\n"
# Functions are inlined, so this drops the packet from any of them. A helper's own 0 might mean "not blocked".
_DROP = b'asm volatile("r0 = 0; exit"); __builtin_unreachable();'
# What the dynamic loader, Python, LLVM and the C++ library say when memory runs out.
_OUT_OF_MEMORY = re.compile(
    "failed to map segment|cannot map zero-fill|cannot allocate|MemoryError|out of memory|bad_alloc", re.IGNORECASE
)


class MapsNeedPrivilege(Error):
    """The C is valid, but BCC creates the maps as part of a compile, and this process may not."""


def _temporary_folder() -> str | None:
    """Whoever can rename the compiler's folder chooses the code that is loaded. So root ignores TMPDIR."""
    if os.geteuid() != 0:
        return None
    return next((folder for folder in ("/tmp", "/var/tmp") if os.access(folder, os.W_OK)), "/run")


def _run(text: str, *options: str) -> tuple[int, str, bytes]:
    # The working directory is first on the include path, so it must hold nothing.
    with tempfile.TemporaryDirectory(prefix="alfwrapper-", dir=_temporary_folder()) as folder:
        with open(f"{folder}/filter.c", "w", encoding="utf-8") as file:
            file.write(text)
        try:
            done = subprocess.run(
                [*shipped.python("bpf.compiler.child"), *options],
                cwd=folder,
                env=shipped.ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            return 1, f"the compiler ran for over {_TIMEOUT} s; unroll fewer loops", b""
        output = done.stdout.decode(errors="replace")
        if done.returncode:
            return done.returncode, output, b""
        with open(f"{folder}/result.json", "rb") as result:
            return 0, output, result.read()


def _errors(source: Source, output: str) -> list[str]:
    errors = re.findall(r"^/virtual/main\.c:(\d+):(\d+): (?:fatal )?error: (.*)", output, re.MULTILINE)
    return [f"{source.place(int(line))}:{column}: {cause}" for line, column, cause in errors[:4]]


def _with_missing_returns(source: Source) -> bytes:
    """Where a function can end without a result, the compiler may choose ALF_PASS. This makes such a path drop."""
    lines, braces, is_missing = source.text.encode().split(b"\n"), [], False
    # BCC compiles several times, and only the first has our columns.
    output = _run(source.numbered())[1].partition(" generated.\n")[0]
    for line, column, text in re.findall(r"^/virtual/main\.c:(\d+):(\d+): (.*\n)", output, re.MULTILINE):
        if text.startswith("warning") and (is_missing := text.endswith(_MISSING_RETURN)):
            braces.append((int(line), int(column)))
        elif is_missing and text.startswith("note: expanded from macro"):
            braces[-1] = int(line), int(column)
    for line, column in sorted(set(braces), reverse=True):
        lines[line - 1] = lines[line - 1][: column - 1] + _DROP + lines[line - 1][column - 1 :]
    status, output, result = _run(b"\n".join(lines).decode())
    if status or _MISSING_RETURN in output:
        raise CompileError(f"{source.path}: a function can end without a result; end each with a return")
    return json.dumps({**json.loads(result), "missing_returns": sorted({line for line, _ in braces})}).encode()


def run_bcc(source: Source) -> bytes:
    if void := re.search(r"(?m)^[ \t]*void\s+filter\s*\(", source.text):
        place = source.place(source.text.count("\n", 0, void.start()) + 1)
        raise CompileError(f"{place}: the filter has no result; declare it `int`, and return ALF_PASS or ALF_DROP")
    status, output, result = _run(source.text)
    if status == 0:
        return _with_missing_returns(source) if _MISSING_RETURN in output else result
    if status == -signal.SIGKILL or (_OUT_OF_MEMORY.search(output) and not _errors(source, output)):
        fix = "raise MemoryMax= or `ulimit -v`, or free some memory"
        raise Error(f"{source.path}: the compiler ran out of memory; {fix}")
    if status == child.NO_BCC:
        raise Error(f"BCC cannot be loaded ({output.strip()}); run `apt install python3-bpfcc`")
    if status == child.NO_ENTRY:
        raise Error(f"{source.path}: there is no entry function; write `int filter(struct __sk_buff *skb)`")
    if re.search(r"^could not open bpf map: .*not permitted", output, re.MULTILINE):
        raise MapsNeedPrivilege(f"{source.path}: creating its maps needs root or CAP_BPF; run this with sudo")
    # BCC rewrites map methods, which moves the lines after them. So ask again with every line numbered.
    lines = _errors(source, output)
    if lines:
        lines = _errors(source, _run(source.numbered())[1]) or lines
    if not lines:
        last = [line for line in output.splitlines() if "error" in line.lower()] or output.splitlines()[-2:]
        lines = [f"{source.path}: {line.strip()[:300]}" for line in last[:3] or ["the compiler crashed"]]
    raise CompileError("\n".join(lines))


def _line_of(source: Source, instruction: int) -> int | None:
    """Compiles again, with a listing."""
    listing = _run(source.numbered(), "lines")[1].partition("Disassembly of function filter\n")[2]
    line = None
    for number, at in re.findall(r"^; .*// Line +(\d+)$|^ *(\d+):", listing.partition("Disassembly")[0], re.MULTILINE):
        if at and int(at) > instruction:
            break
        line = int(number or 0) or line
    return line


def verifier_error(source: Source, log: str, start: int) -> CompileError:
    """`start` is where this source's instructions begin in the program."""
    lines = [line for line in log.splitlines() if line and not line.startswith(("processed ", "verification time"))]
    steps = [(at, int(found[1])) for at, line in enumerate(lines) if (found := re.match(r"(\d+): \(", line))]
    causes = lines[steps[-1][0] + 1 :] if steps else lines
    causes = [line[:200] for line in causes if not re.match(r"(cur|old) state|\d+: |from \d+", line)][-2:]
    line = _line_of(source, steps[-1][1] - start) if steps and steps[-1][1] >= start else None
    message = f"{source.place(line) if line else source.path}: the kernel's verifier refused the filter: "
    message += "; ".join(causes)
    if "_or_null" in message:
        message += "; test the result of lookup() against NULL before you use it"
    elif "invalid mem access 'scalar'" in message:
        message += "; if this is a global variable or a constant table, use a map instead"
    if os.environ.get("ALFWRAPPER_VERIFIER_LOG"):
        return CompileError(f"{log}\n{message}")
    return CompileError(f"{message}\nset ALFWRAPPER_VERIFIER_LOG=1 to see the whole log")
