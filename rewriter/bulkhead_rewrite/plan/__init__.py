"""Choosing an edit for each hit. docs/rewriting.md explains the strategies and their limits."""
