"""Modules of Linux that `make kernel` does not build, and that no rule was written from."""
