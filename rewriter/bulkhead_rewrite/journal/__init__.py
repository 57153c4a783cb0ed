"""The monitor's journal: its format, the check of its hash chain, and the reports."""
