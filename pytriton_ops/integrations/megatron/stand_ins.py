"""Runs Megatron's own code on other state than the model's."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_REGISTRIES = ("_parameters", "_buffers", "_modules")


def stand_in(module: Any, **attributes: Any) -> Any:
    """A shallow copy with these attributes and no hooks. Assigning to it spares the module."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    own, theirs = vars(twin), vars(module)
    own.update({**theirs, **own, "training": module.training, "_compiled_call_impl": None})
    for registry in _REGISTRIES:
        own[registry] = {k: v for k, v in theirs[registry].items() if k not in attributes}
    own.update(attributes)
    return twin


def config_with(config: Any, **fields: Any) -> Any:
    """`dataclasses.replace` would validate and derive every field again."""
    changed = copy.copy(config)
    vars(changed).update(fields)
    return changed


@contextmanager
def swapped(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets those that the module or class has, for the length of the block."""
    before = {name: getattr(owner, name) for name in attributes if hasattr(owner, name)}
    for name in before:
        setattr(owner, name, attributes[name])
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
