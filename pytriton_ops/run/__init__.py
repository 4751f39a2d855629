"""`install()` and `python -m pytriton_ops.run`, which put our kernels under a trainer."""
