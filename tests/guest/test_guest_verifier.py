"""These kernels' verifiers merge few of the ways through a program, and give up after a million steps."""

from guest_scene import INSIDE


def test_largest_filters_leave_the_verifier_room_for_other_combinations_of_rules(scene):
    samples = 6 if scene.guest.release == 12 else 2
    rows = [line.split() for line in scene.output(f"python3 {INSIDE}/verifier_steps.py {samples}").splitlines()]
    print(rows)
    assert len(rows) == 12 + 2 * samples and all(0 < int(steps) < 600_000 for _, _, steps in rows), rows
