"""What torchtitan's fused norms share: the config, the forward, the check and the override."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchtitan.config import Configurable
from torchtitan.config.override import derive, override

from pytriton_ops.integrations.comparison import Pairs, with_gradients
from pytriton_ops.integrations.torchtitan.reporting import part_named
from pytriton_ops.norm import check_settings
from pytriton_ops.runtime.backends import Backend

# Norms that differ only in these fields share one check. Any other may change the formula.
_SHARED_FIELDS = {"dim", "normalized_shape", "eps", "gain_center", "sm_margin"}
_FIELDS_OF_EVERY_MODULE = {"param_init", "sharding_config"}
_CHECKED_ROWS = 4


class FusedNorm(nn.Module):
    """The first base of a norm whose second base is torchtitan's, which `stock` names again.

    The norm defines `_fused`. It gets the stock class's name and the signature of its forward, and
    a `Config` with our options. Its state, sharding and init are unchanged.
    """

    Config: ClassVar[Any]
    weight: Tensor
    eps: float
    _stock: ClassVar[Any]
    _fused: Callable[..., Tensor]
    _why_not_its_arguments: ClassVar[str | None] = None

    def __init_subclass__(cls, stock: Any = None, input_name: str | None = None) -> None:
        if stock is not None:  # a user's subclass inherits all this
            cls._stock, cls.Config = stock, _config_for(cls, stock)
            cls.__name__ = stock.__name__  # pickles go by __qualname__, which stays ours
            own, first, *others = inspect.signature(stock.forward).parameters.values()
            signature = inspect.Signature(
                [own, first.replace(name=input_name or first.name), *others]
            )
            cls.forward = _forward_with(signature)
            if len(signature.parameters) != len(inspect.signature(cls._fused).parameters):
                cls._why_not_its_arguments = f"its forward takes {[*signature.parameters][1:]}"
        super().__init_subclass__()

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        check_settings(config.eps, sm_margin=config.sm_margin, backend=config.backend)
        self.sm_margin, self.backend = config.sm_margin, config.backend
        self._part = part_named(self._stock.__name__ + _variant_of(config))
        # The first call may be traced or captured. But a process that has not chosen its GPU yet
        # must not be given the first one, so it waits for that call.
        if torch.cuda.is_initialized() and not self._why_unsupported():
            self._part.check_once(partial(self._compare, on_gpu=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A loaded norm counts in this process's report, and is checked against its torchtitan."""
        name = state["_part"].name if "_part" in state else self._stock.__name__
        options = state.pop("options", {})  # where 0.1 stored them
        super().__setstate__({**state, **options, "_part": part_named(name)})

    @property
    def _options(self) -> dict[str, Any]:
        return {"sm_margin": self.sm_margin, "backend": self.backend}

    def _why_unsupported(self) -> str | None:
        return self._why_not_its_arguments

    def _compare(self, generator: torch.Generator, on_gpu: bool) -> Pairs:
        """On a twin with parameters of its own, since ours may be meta tensors or sharded."""

        def draw(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32)
            return values.to("cuda" if on_gpu else "cpu").requires_grad_()

        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _parameters=dict.fromkeys(self._parameters))
        weights = {name: draw(*each.shape) for name, each in self.named_parameters(recurse=False)}
        for name, weight in weights.items():
            vars(twin)[name] = weight
        # Large enough to show where each enters the formula.
        vars(twin).update(dict.fromkeys(vars(self).keys() & {"eps", "gain_center"}, 0.5))
        twin.backend = self.backend if on_gpu else "torch"

        shape = _CHECKED_ROWS, *(getattr(self, "normalized_shape", None) or twin.weight.shape)
        inputs = {name: draw(*shape) for name in inspect.signature(twin._fused).parameters}
        outputs = twin._fused(*inputs.values()), self._stock.forward(twin, *inputs.values())
        return with_gradients("the output", outputs, inputs | weights, draw(*shape).detach())


def _config_for(fused: type, stock: Any) -> type:
    @dataclass(kw_only=True, slots=True)
    class Config(stock.Config):
        sm_margin: int = 0
        backend: Backend | None = None

    Config.__module__, Config.__qualname__ = fused.__module__, f"{fused.__qualname__}.Config"
    return Config


def _forward_with(signature: inspect.Signature) -> Callable[..., Tensor]:
    """torchtitan's sharding rules go by the arguments' names, which differ between releases."""

    def forward(self: FusedNorm, *inputs: Any, **keywords: Any) -> Tensor:
        if keywords:
            call = signature.bind(self, *inputs, **keywords)
            inputs, keywords = call.args[1:], call.kwargs
        if reason := self._why_unsupported():
            self._part.step_aside(reason)
        elif self._part.is_trusted(partial(self._compare, on_gpu=inputs[0].is_cuda)):
            return self._part.run(self._fused, *inputs)
        return self._stock.forward(self, *inputs, **keywords)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward


def _variant_of(config: Any) -> str:
    """Such as " with activation_fn=Sigmoid.Config()"."""
    settings = []
    for field in fields(config):
        value = getattr(config, field.name)
        is_shared = field.name in _SHARED_FIELDS and isinstance(value, int | float)
        if not (is_shared or field.name in _FIELDS_OF_EVERY_MODULE or value == field.default):
            settings.append(f"{field.name}={value!r}")
    return f" with {', '.join(settings)}" if settings else ""


def find_stock_norm(*paths: str) -> Any:
    """The first of these classes in `torchtitan.models` that can be imported.

    Failing that, it is a class that no model uses, so that the override replaces nothing.
    """
    for path in paths:
        try:
            return pkgutil.resolve_name(f"torchtitan.models.{path}")
        except Exception as error:  # a model may need another package, or a later torch
            reason = f"torchtitan.models.{path} cannot be imported: {error}".splitlines()[0]
    part_named(paths[0].partition(":")[2]).note_absent(reason)

    class Absent(nn.Module, Configurable):
        @dataclass(kw_only=True, slots=True)
        class Config(Configurable.Config):
            pass

        def forward(self, *_: Any, **__: Any) -> None:
            raise ImportError(reason)

        __init__ = forward

    return Absent


def register_override(fused: type[FusedNorm], path: str) -> Callable[..., Any]:
    """Makes the function that torchtitan's command line knows by this path."""

    def replace(config: Any, *, sm_margin: int = 0, backend: Backend | None = None) -> Any:
        """The override. Its options are those of `rms_norm`, given as JSON after an equals sign."""
        return derive(config, fused.Config, sm_margin=sm_margin, backend=backend)

    replace.__module__, _, replace.__name__ = path.rpartition(".")
    replace.__qualname__ = replace.__name__
    description = f"pytriton_ops' fused {fused.__name__}"
    # A subclass of the stock norm computes something else.
    return override(target=fused._stock.Config, exact=True, description=description)(replace)
