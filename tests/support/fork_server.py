"""Imported once by the process that test processes are forked from. It must not use CUDA."""

import gc
import importlib
from unittest import mock

import gpusim

gpusim.install_if_no_gpu()

# torch 2.11 asks whether there is a GPU while importing these, and then denies it to any fork.
with mock.patch("torch._C._cuda_getDeviceCount", return_value=1):
    for name in ("pytest", "hypothesis", "torch._dynamo", "torch._inductor.compile_fx"):
        importlib.import_module(name)
# It hashes all of Triton, in each process that looks a kernel up.
importlib.import_module("triton.runtime.cache").triton_key()
gc.freeze()
