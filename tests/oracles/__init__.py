"""Other libraries' kernels, which the tests, the benchmark and the demo compare with ours."""
