"""The GOOD paper's experiments."""
