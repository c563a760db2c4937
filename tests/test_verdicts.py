"""The kernel's verdict, held against the plain-Python one."""

import random
import socket
from types import SimpleNamespace

import frames
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alfwrapper.addresses.prefixes import BITS, MAPPED, Prefix
from alfwrapper.bpf import buckets, layouts, stock
from alfwrapper.bpf.loader import Loader
from alfwrapper.enforce.judge import Judge
from alfwrapper.kernel.bpf import INSTRUCTION
from alfwrapper.rules import verdict
from alfwrapper.rules.model import DENY
from alfwrapper.rules.table import KINDS


@st.composite
def prefixes(draw):
    """Drawn around a few addresses, so that they nest, touch and tie."""
    version = draw(st.sampled_from([4, 6]))
    bits = BITS[version]
    near = draw(st.sampled_from([0, 2**bits - 1, 2 ** (bits - 1), 0x20010DB8 << bits - 32, 2 ** (bits // 2)]))
    number = near ^ draw(st.integers(0, 255)) << draw(st.integers(0, bits - 8))
    prefix = Prefix(version, number, bits).widened(draw(st.integers(0, bits) | st.integers(bits - 3, bits)))
    return Prefix(4, 0, 0) if version == 6 and prefix.network >> 32 == MAPPED else prefix


def edges(prefix):
    bits = BITS[prefix.version]
    for number in (prefix.network - 1, prefix.network, prefix.last, prefix.last + 1):
        if 0 <= number < 2**bits and (prefix.version == 4 or number >> 32 != MAPPED):
            yield Prefix(prefix.version, number, bits)


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM, "xdp"])
@pytest.mark.parametrize("hardened", [False, True])
def test_kernel_agrees_with_plain_python_at_prefix_edges(lab, kind, hardened):
    loader = Loader(0, hardened=hardened)
    held = [] if kind == "xdp" else [lab.enter_context(socket.socket(type=kind))]

    @settings(max_examples=100)
    @given(st.lists(st.tuples(st.sampled_from(["Allow", "Deny"]), prefixes()), min_size=1, max_size=30))
    def check(rules):
        policy, loaded = frames.load([(key, str(prefix)) for key, prefix in rules], held, loader)
        (program,), judge = loaded.programs.values(), Judge(loaded, {})
        for address in {edge for _, prefix in rules for edge in edges(prefix)}:
            expected = verdict.decide(verdict.RuleFacts.of(policy), verdict.configured(policy, address)).passes
            assert (program.test_run(frames.frame(address))[0] > 1) == expected == judge(address).passes, address

    check()


@pytest.mark.parametrize(("version", "spread"), [(4, 32), (4, 20), (6, 128), (6, 40)])
def test_long_list_is_exact_however_it_is_spread(lab, version, spread):
    chance = random.Random(spread)
    base = 0x20010DB8 << 96 if (version, spread) == (6, 40) else 0
    listed = {base | chance.getrandbits(spread) for _ in range(100_000)}
    path = lab.write("list", "\n".join(str(Prefix(version, number, BITS[version])) for number in listed))
    with socket.socket() as sock:
        program = frames.load([("DenyFile", str(path))], [sock])[1].programs["tcp"]
    for number in [min(listed), max(listed), *chance.sample(sorted(listed), 2000)]:
        for address in edges(Prefix(version, number, BITS[version])):
            assert bool(program.test_run(frames.frame(address))[0]) == (address.network not in listed)


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("hardened", [False, True])
def test_buckets_of_every_fullness_are_exact(lab, version, hardened):
    """Clusters of 1 to 40 entries, so that buckets are empty, just full, crowded, and spill across pages."""
    chance, bits, listed = random.Random(version), BITS[version], set()
    for _ in range(1500):
        centre, spread = chance.getrandbits(bits), chance.choice([8, bits // 2, bits // 2 + 4, bits - 14])
        for _ in range(chance.randint(1, 40)):
            length = chance.choice([bits, bits - spread // 2, max(bits - spread, bits // 2)])
            listed.add(Prefix(version, centre ^ chance.getrandbits(spread), bits).widened(length))
    lengths = {prefix.length for prefix in listed}
    path = lab.write("list", "\n".join(map(str, listed)))
    with socket.socket() as sock:
        loaded = frames.load([("DenyFile", str(path))], [sock], Loader(0, hardened=hardened))[1]
    program, judge = loaded.programs["tcp"], Judge(loaded, {})
    for prefix in [min(listed), max(listed), *chance.sample(sorted(listed), 3000)]:
        for address in edges(prefix):
            expected = listed.isdisjoint(map(address.widened, lengths))
            assert bool(program.test_run(frames.frame(address))[0]) == expected == judge(address).passes, address


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("far", range(4))
def test_far_off_entries_beside_a_dense_list_are_exact(lab, version, far):
    chance, bits = random.Random(far), BITS[version]
    length = min(bits, 64)
    numbers = [1 << length - 1 | chance.getrandbits(16) for _ in range(1000)]
    numbers += [side << length - 1 | chance.getrandbits(length - 1) for side in (0, 1) for _ in range(far)]
    listed = {Prefix(version, number << bits - length, length) for number in numbers}
    with socket.socket() as sock:
        loaded = frames.load([("Deny", " ".join(map(str, listed)))], [sock])[1]
    program, judge = loaded.programs["tcp"], Judge(loaded, {})
    anywhere = [Prefix(version, chance.getrandbits(bits), bits) for _ in range(100)]
    for address in {edge for prefix in (*listed, *anywhere, Prefix(version, 0, 0)) for edge in edges(prefix)}:
        expected = address.widened(length) not in listed
        assert bool(program.test_run(frames.frame(address))[0]) == expected == judge(address).passes, address


def test_any_bytes_can_be_read_as_buckets():
    """Root looks addresses up in tables that other users wrote."""
    chance = random.Random(0)
    for _ in range(2000):
        fields = [chance.getrandbits(chance.choice([4, 9, 32])) for _ in range(5)]
        table = bytes(ranges := layouts.Ranges(*fields)) + bytes(chance.choices([0, 0, 1, 255], k=1000))
        for version, bits in BITS.items():
            assert buckets.find(table, ranges, version, chance.getrandbits(bits)) in (0, 1, 255, DENY << 6, *table[:24])


def stack_stores(code):
    """The opcodes that write to the stack, except the store of a 64-bit constant."""
    rows = INSTRUCTION.iter_unpack(code)
    return {op for op, registers, _, _ in rows if op & 7 in (2, 3) and registers & 15 == 10} - {0x7A}


@pytest.mark.parametrize("variant", ["tcp", "udp", "tokens", *stock.on_cgroup(list(KINDS))])
def test_stock_filter_makes_no_narrow_store_to_its_stack(lab, variant):
    """Linux 6.1 refuses some of those with CAP_BPF alone, and newer kernels don't."""
    assert stack_stores(Loader(0, hardened=True)._stock_program(variant, list(KINDS)).code) <= {0x7B}


ON_MACHINE = ["machine", *(kind for kind in KINDS if kind != "outgoing")]


def deepest_stack(code):
    """As Linux 6.1 counts it: each function on the way takes a multiple of 32 bytes."""
    rows = list(INSTRUCTION.iter_unpack(code))
    calls = {at: at + 1 + row[3] for at, row in enumerate(rows) if row[:2] == (0x85, 0x10)}
    starts = sorted({0, *calls.values(), len(rows)})

    def depth(start):
        own = range(start, starts[starts.index(start) + 1])
        stored = [-rows[at][2] for at in own if rows[at][0] & 7 in (2, 3) and rows[at][1] & 15 == 10]
        return (max([1, *stored]) + 31) // 32 * 32 + max(
            map(depth, {calls[at] for at in own if at in calls}), default=0
        )

    return depth(0)


@pytest.mark.parametrize(("hardened", "kinds"), [(False, [*KINDS]), (True, [*KINDS]), (False, ON_MACHINE)])
def test_cgroup_programs_fit_the_stack_of_older_kernels(lab, hardened, kinds):
    programs, variants = stock.StockPrograms(hardened), [*stock.on_cgroup(kinds), *["lookup"] * ("machine" in kinds)]
    depths = {variant: deepest_stack(programs.program(variant, kinds).code) for variant in variants}
    assert 256 < max(depths.values()) <= 512, depths


def test_count_of_a_user_s_drop_makes_no_narrow_store_to_its_stack(lab):
    loader = Loader(0, own=SimpleNamespace(compiled={"udp"}), hardened=True)
    assert stack_stores(loader._stock_program("udp", list(KINDS), "alf_entry_refused").code) == {0x7B}
