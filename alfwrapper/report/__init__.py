"""Everything that only looks: status, audit, explain, watch, doctor, and the checks of a C filter."""
