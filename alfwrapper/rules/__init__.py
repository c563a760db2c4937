"""Rules as plain data, and their meaning. Needs neither Linux nor privilege."""
