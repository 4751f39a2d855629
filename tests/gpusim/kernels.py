"""Small CUDA kernels for these tests, compiled and launched by the product's runtime."""

import ctypes
from functools import cache

import torch

import gpusim.driver
from pytriton_ops import _C
from pytriton_ops.runtime.cuda import nvrtc


@cache
def compile_cubin(source, options=("-lineinfo",)):
    major, minor = torch.cuda.get_device_capability()
    options = [*options, f"--gpu-architecture=sm_{major}{minor}"]
    return nvrtc().compile("planted.cu", {"planted.cu": source}, options)


def kernel_source(parameters, body):
    """The body starts on line 2, and `t` is the thread's index."""
    signature = f'extern "C" __global__ void planted({parameters})'
    return f"{signature} {{ const int t = threadIdx.x;\n{body}\n}}"


def launch(source, *tensors, threads=32, grid=(1, 1, 1), shared_bytes=0, dependent=False, device=0):
    kernel = _C.Kernel(device, compile_cubin(source), "planted", threads, shared_bytes)
    launcher = _C.Launcher(kernel, grid, [1] * len(tensors), dependent)
    addresses = [each if isinstance(each, int) else each.data_ptr() for each in tensors]
    launcher.run(torch.cuda.current_stream(device).cuda_stream, addresses)


def run(body, x, **options):
    """Runs `body` on `float* x` or `int* x`, and returns x."""
    element = {torch.float32: "float", torch.int32: "int"}[x.dtype]
    launch(kernel_source(f"{element}* x", body), x, **options)
    return x


def launch_through_driver(source, x, *, blocks=1, threads=32, shared_bytes=0, cooperative=False):
    """For what the product's runtime never does. Returns a function that launches."""
    driver = gpusim.driver.library()
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    gpusim.driver.check(driver.cuModuleLoadData(ctypes.byref(module), compile_cubin(source)))
    gpusim.driver.check(driver.cuModuleGetFunction(ctypes.byref(function), module, b"planted"))
    call = driver.cuLaunchCooperativeKernel if cooperative else driver.cuLaunchKernel

    def start():
        pointer = ctypes.c_void_p(x.data_ptr())
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(pointer))
        shape = (blocks, 1, 1, threads, 1, 1, shared_bytes)
        gpusim.driver.check(call(function, *shape, None, arguments, None))

    return start


def floats(count, device="cuda"):
    return torch.arange(count, dtype=torch.float32, device=device)


def integers(count):
    return torch.arange(count, dtype=torch.int32, device="cuda")
