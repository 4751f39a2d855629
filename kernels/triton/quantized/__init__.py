"""The Triton kernels of the norm with FP8 output."""
