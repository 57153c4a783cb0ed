"""Find and remove privileged byte sequences in x86-64 Linux kernels and modules."""
