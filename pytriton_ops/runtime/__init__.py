"""What every operation runs on. It knows none of them, and nothing here is public."""

import torch

# Only the first two numbers count, since NVIDIA's 2.11.0a0 sorts before 2.11.
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(f"torch is version {torch.__version__}; pytriton_ops needs 2.11 or later")
