"""Public functions apply autocast to their arguments. Below them, dtypes are as they were given."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def is_autocast_on(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocast_on(device) else nullcontext()
