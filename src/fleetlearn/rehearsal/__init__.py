"""A scenario as real processes on loopback.

Each node is the live runtime in a process of its own, and talks to its peers over TLS. A conductor keeps the clock and
the simulator's radio: a node asks it before each transfer, and hears when that ends and how much of it arrives.
"""
