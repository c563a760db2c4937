"""Text to values: addresses, times, ports. Needs neither Linux nor privilege."""
