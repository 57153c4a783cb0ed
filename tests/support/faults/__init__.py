"""Faults planted in real modules, to measure what confinement contains."""
