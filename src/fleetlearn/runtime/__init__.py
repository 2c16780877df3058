"""What a node does alike in simulation and on a device. Each runtime adds its clock and its way to other nodes."""
