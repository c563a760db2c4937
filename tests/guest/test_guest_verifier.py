"""These kernels' verifiers merge few of the ways through a program, and give up after a million steps."""

from guest_scene import INSIDE, PYTHON


def test_largest_filters_leave_the_verifier_room_for_other_combinations_of_rules(scene):
    samples = 6 if scene.guest.release == 12 else 2
    rows = [line.split() for line in scene.output(f"python3 {INSIDE}/verifier_steps.py {samples}").splitlines()]
    print(rows)
    assert len(rows) == 22 + 2 * samples
    for loader, variant, steps in rows:
        # The machine's filter has more ways into the same rules.
        assert 0 < int(steps) < (800_000 if loader == "machine" else 600_000), (loader, variant)


def test_ways_out_that_only_these_kernels_have_are_stopped_too(scene):
    ways = "plain lite-allowed lite option control-message routing-header routing-message"
    script = f"""
        ip link set lo up; ip -6 route add local 2001:db8::/32 dev lo; echo 1 >/proc/sys/net/ipv6/ip_nonlocal_bind
        {PYTHON} {INSIDE}/ways_out.py {ways}
        alfwrapper run --connect-allow "127.0.0.5 2001:db8::5" -- {PYTHON} {INSIDE}/ways_out.py {ways}
    """
    assert scene.output(f"unshare --net sh -ec '{script}'").split() == ["left"] * 9 + ["stopped"] * 5
