"""A module for each section of the performance page. Each has `run(bench) -> Section`."""

NAMES = (
    "throughput",
    "lookup",
    "verdict",
    "denied",
    "connections",
    "service",
    "machine",
    "udp",
    "outgoing",
    "flood",
    "xdp",
    "launch",
    "loading",
    "list_forms",
    "bans",
    "endurance",
)
