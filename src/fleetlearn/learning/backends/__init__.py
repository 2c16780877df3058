"""Training backends: the reference, which is plain PyTorch, and faster ones that are checked against it."""
