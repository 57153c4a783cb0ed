"""Suites that others wrote, run with the modules confined and unconfined."""
