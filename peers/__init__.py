"""Bindings to other libraries' kernels, which the tests, the benchmark and the demo share."""
