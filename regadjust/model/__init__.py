"""A formula and a design, bound to a table and turned into sweeps."""
