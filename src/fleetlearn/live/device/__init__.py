"""What only a real machine has, and a rehearsal leaves out: its files, published model, ports and metrics."""
