"""Ties losses and unused parameters to a layer's output. It has no kernels."""
