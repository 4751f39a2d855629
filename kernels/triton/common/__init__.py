"""What the Triton kernels of every operation share."""
