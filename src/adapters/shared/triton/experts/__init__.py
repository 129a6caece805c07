"""The experts op's weights on the device, and its matmuls."""
