"""The fitted value, and what is computed from it."""
