"""The kernel's verdict, held against the plain-Python one."""

import random
import socket

import frames
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alfwrapper.kernel.bpf import INSTRUCTION
from alfwrapper.loading.loader import Loader
from alfwrapper.policy import verdict
from alfwrapper.policy.model import KINDS
from alfwrapper.policy.prefixes import BITS, MAPPED, Prefix
from alfwrapper.state.judge import Judge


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
            expected = verdict.decide(verdict.Outline.of(policy), verdict.configured(policy, address)).passes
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


@pytest.mark.parametrize("variant", ["tcp", "udp", "tokens", "refused"])
def test_stock_filter_makes_no_narrow_store_to_its_stack(lab, variant):
    """Linux 6.1 refuses some of those with CAP_BPF alone, and newer kernels don't."""
    code = Loader(0, hardened=True)._compile(variant, list(KINDS)).code
    stores = [op for op, registers, _, _ in INSTRUCTION.iter_unpack(code) if op & 7 in (2, 3) and registers & 15 == 10]
    assert set(stores) - {0x7A} == {0x7B}
