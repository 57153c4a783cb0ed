"""One self-contained HTML page, for an audit or a rewrite. It fetches nothing."""
