"""Putting a check in front of each store and each return of a module.

docs/companion/checks.md gives the rules, which the verifier follows on its own.

    code.py    the module's instructions, and what the kernel's tables say of them
    needs.py   which check an instruction needs
    spans.py   which stores can often share one
    calls.py   the bytes that call a check
    layout.py  where everything lies once those bytes are in
    insert.py  the module with its checks, as if it had been linked so
"""
