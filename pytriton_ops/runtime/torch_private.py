"""Every private name of torch's that the package uses.

A torch that lacks one still imports the package. The name then stands for a public route where
there is one, and otherwise for a function that says what is missing.
"""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(name: str, instead: Any = None) -> Any:
    def missing(*_arguments: Any, **_keywords: Any) -> NoReturn:
        raise RuntimeError(
            f"pytriton_ops needs {name} here, and torch {torch.__version__} lacks it"
        )

    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return missing if instead is None else instead


def _on_first_use(name: str) -> Callable[..., Any]:
    """For a name whose module is slow to import."""
    return lambda *arguments, **keywords: _find(name)(*arguments, **keywords)


def _empty_on_gpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _zero_each(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


# Quicker forms of public functions, for what every call does.
current_device = _find("torch:_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _find(
    "torch:_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_on_current_gpu = _find("torch:_C._dynamo.guards._empty_strided_cuda", _empty_on_gpu)
allocate_on_current_gpu = _find(
    "torch:_C._cuda_cudaCachingAllocator_raw_alloc",
    lambda size, stream: torch.cuda.caching_allocator_alloc(size, stream=stream),
)
free_on_gpu = _find(
    "torch:_C._cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete
)
any_autocast_may_be_on = _find("torch:_C._is_any_autocast_enabled", lambda: True)
zero_each = _find("torch:_foreach_zero_", _zero_each)

# Without it every call is planned afresh, which is slow but right.
dlpack_api = getattr(Tensor, "__dlpack_c_exchange_api__", None)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for plain tensors, without the Python wrappers around either pass."""
    apply = vars(_find("torch:_C._FunctionBase", object)).get("apply")
    node = getattr(function, "_backward_cls", None)
    if apply is None or node is None:
        return function.apply
    node.apply = function.backward
    return apply.__get__(None, function)


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# What is watching this call. If torch cannot say, the call goes through its operator.
is_jit_tracing = _find("torch:_C._is_tracing", torch.jit.is_tracing)
has_function_mode = _find("torch:_C._is_torch_function_mode_enabled", lambda: True)
below_autograd = _find("torch:_C._AutoDispatchBelowAutograd")
dispatch_mode_count = _find("torch:_C._len_torch_dispatch_stack", lambda: 1)
has_kernel_for = _find("torch:_C._dispatch_has_kernel_for_dispatch_key", lambda *_: False)
proxies_of = _on_first_use("torch.fx.experimental.proxy_tensor:_get_proxies")
is_under_func_transform = _find("torch:_C._are_functorch_transforms_active", lambda: False)


# If torch cannot say, it refuses our autograd functions itself, as it does for transforms.
forward_ad_level = partial(getattr, forward_ad, "_current_level", -1)


_mode_with_key = _find("torch:_C._get_dispatch_mode", lambda _key: None)
_FUNCTIONAL = _find("torch:_C._TorchDispatchModeKey.FUNCTIONAL")


def is_functionalizing() -> bool:
    """AOTAutograd runs a function this way once, with no tracer, before it traces it."""
    return dispatch_mode_count() > 0 and _mode_with_key(_FUNCTIONAL) is not None


def traced_inputs_behind(tensor: Tensor) -> list[Tensor]:
    """The inputs of the graph that AOTAutograd is tracing from which this tensor is computed."""
    stack, behind = [proxy.node for proxy in proxies_of(tensor)], set()
    while stack:
        if (node := stack.pop()) not in behind:
            behind.add(node)
            stack += node.all_input_nodes
    tracked = proxies_of(tensor)[0].tracer.tensor_tracker.items()
    inputs = {
        slot.proxy.node: each for each, slot in tracked if slot.proxy.node.op == "placeholder"
    }
    return [each for node, each in inputs.items() if node in behind]


def mark_input_static(tensor: Tensor) -> None:
    """`mark_static_address` from inside traced code, for the input that `tensor` is or views."""
    from torch._dynamo.comptime import comptime

    comptime(_mark_input_static)


def _mark_input_static(context: Any) -> None:
    proxy = context.get_local("tensor").as_proxy()
    memory = proxy.node.meta["example_value"].untyped_storage()
    tracer = proxy.tracer
    while tracer.parent is not None:  # as in a checkpoint
        tracer = tracer.parent
    for node in tracer.graph.find_nodes(op="placeholder"):
        value = node.meta.get("example_value")
        if isinstance(value, Tensor) and value.untyped_storage() is memory:
            node.meta.setdefault("tensor_dict", {}).setdefault(
                "_dynamo_static_input_type", "unguarded"
            )


def changed_since_first_trace(value: float) -> bool:
    """For a symbolic number in code that Dynamo traces. Unlike a comparison, it adds no guard."""
    from torch._dynamo.comptime import comptime

    comptime(_compare_with_first_trace)
    return _last_comparison()


_first_values: dict[tuple[int, str], float] = {}
_comparisons: list[bool] = []


def _compare_with_first_trace(context: Any) -> None:
    trace, attempt = _find("torch._guards:CompileContext.current_trace_id")()
    number = context.get_local("value").as_fake().node
    key = trace.frame_id, str(number.expr)
    if trace.frame_compile_id == 0:
        _first_values[key] = number.hint
    _comparisons.append(_first_values.get(key) != number.hint)
    if _comparisons[-1] and attempt == 0:  # Dynamo would fix it again because it did so before
        fixed = _find("torch._dynamo.symbolic_convert:TensorifyState.force_specializations", set())
        fixed -= {symbol.name for symbol in number.expr.free_symbols}


@run_while_tracing
def _last_comparison() -> bool:
    return _comparisons.pop()


def call_unguarded(owner: Any, method: str, argument: str | None) -> None:
    """In code that Dynamo traces, calls the real object's method. It guards nothing that this
    reads, so objects that share compiled code go on sharing it."""
    from torch._dynamo.comptime import comptime

    comptime(_call_unguarded)


def _call_unguarded(context: Any) -> None:
    owner = context.get_local("owner")._i_will_not_complain_if_bc_breaks_VariableTracker().value
    method, argument = (context.get_local(n).as_python_constant() for n in ("method", "argument"))
    getattr(owner, method)(argument)


# The running backward pass.
pass_names_no_inputs = _find("torch:autograd._is_checkpoint_valid")
current_pass_id = _find("torch:_C._current_graph_task_id")
current_node = _find("torch:_C._current_autograd_node")
will_run_node = _find("torch:_C._will_engine_execute_node")
at_end_of_pass = _find("torch:autograd.Variable._execution_engine.queue_callback")
innermost_saved_tensor_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks")
pop_saved_tensor_hooks = _find("torch:_C._autograd._pop_saved_tensors_default_hooks")
push_saved_tensor_hooks = _find("torch:_C._autograd._push_saved_tensors_default_hooks")


never_compiled = _find("torch:_disable_dynamo")  # it imports the compiler only at the first call


def put_last_before_step(optimizer: Any, key: str, hook: Callable[..., Any]) -> None:
    optimizer._optimizer_step_pre_hooks[key] = hook
    optimizer._optimizer_step_pre_hooks.move_to_end(key)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Unlike `torch.utils.swap_tensors`, it keeps attributes and allows weak references."""
    torch._C._swap_tensor_impl(first, second)


def schema_of(operator: Any) -> Any:
    return operator._schema


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's `to_local`, outside autograd. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_id(tensor: Tensor) -> int:
    """The same for all views of one allocation. Unlike an address, fake tensors have one too."""
    return local_part(tensor).untyped_storage()._cdata


def exempt_from_compiled_recompute(result: Tensor) -> None:
    """While both passes are traced: has the forward save this result, and its operator's others."""
    if (
        not is_functionalizing()
        or _find("torch.fx.experimental.proxy_tensor:get_proxy_mode")() is None
    ):
        return
    for proxy in proxies_of(result):
        (operator,) = proxy.node.all_input_nodes
        for node in (operator, *operator.users):  # what it wrote in place is among these
            node.meta["recompute"] = _find("torch.utils.checkpoint:CheckpointPolicy").MUST_SAVE


REPLICATE_METHOD = "_replicate_for_data_parallel"  # of a module


def has_hooks(module: torch.nn.Module) -> bool:
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(getattr(module, kind, True) for kind in kinds)


def hooks_around(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """All that a call of this module runs in either pass, with those for every module."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    tables = [getattr(module, kind) for kind in kinds]
    tables += [getattr(torch.nn.modules.module, f"_global{kind}") for kind in kinds]
    return [hook for table in tables for hook in table.values()]


def ragged_dim(jagged: Any) -> int:
    """Under the compiler, a ragged size looks like any other symbolic one."""
    return jagged._ragged_idx


def known_sequence_lengths(jagged: Tensor) -> tuple[int | None, int | None]:
    """The least and the greatest, if finding them needs no synchronisation."""
    return getattr(jagged, "_maybe_min_seqlen", None), getattr(jagged, "_maybe_max_seqlen", None)


group_named = _find("torch.distributed.distributed_c10d:_resolve_process_group")
assert_on_device = _find("torch:_assert_async")
tree_flatten = _find("torch.utils._pytree:tree_flatten")
tree_unflatten = _find("torch.utils._pytree:tree_unflatten")
tree_leaves = _find("torch.utils._pytree:tree_leaves")
