"""Static analysis of a module's machine code: what it stores to, frees and calls by pointer.

types    Structures and prototypes, from the module's BTF and the kernel's.
steps    Reduces each instruction to what it does to pointers.
values   What is known about a register.
flow     Follows the values through every path of every function, error paths included.
"""
