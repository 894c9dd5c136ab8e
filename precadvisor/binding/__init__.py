"""Binds the timed routines of a single operation to the caller's own arrays."""
