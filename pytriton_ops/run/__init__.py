"""`python -m pytriton_ops.run SCRIPT ARGS` runs a training script on our kernels, unchanged."""
