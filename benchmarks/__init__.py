"""alfwrapper beside its peers. Run `/usr/bin/python3 -m benchmarks` as root, from the checkout."""
