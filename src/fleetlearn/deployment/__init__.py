"""A real fleet as its user meets it: enrolling nodes, starting one from its config, and reading their folders."""
