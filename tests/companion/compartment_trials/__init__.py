"""What a compartment is stopped from doing, each with a control in which the same act succeeds.

This is a package so that its files share one guest, which ends with the last of their tests.
"""
