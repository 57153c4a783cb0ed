"""Boot a kernel and audit what is executable in its memory. boot_test.py is the way in."""
