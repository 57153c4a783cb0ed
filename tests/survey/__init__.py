"""`make survey`: audit, rewrite, verify and boot every kernel in Debian's archive."""
