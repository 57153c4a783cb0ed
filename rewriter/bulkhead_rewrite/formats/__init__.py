"""File formats: what wraps the code, and how to put the wrapping back."""
