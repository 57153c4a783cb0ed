"""Finding sequences: in the stored bytes, at every slide, and in every patched form."""
