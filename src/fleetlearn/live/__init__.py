"""The runtime behind `node.py` on a real device: one node in one process, which reaches its peers by TLS."""
