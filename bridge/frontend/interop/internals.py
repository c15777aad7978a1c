"""Lists every private name of Paddle's that the bridge uses, and is the only way to reach one.

A name is private if it starts with an underscore, or lies in a module that Paddle does not
document. None is looked up before it is needed, and each hook probes those that it depends on.
"""

import functools
import inspect
import operator
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Members:
    """Stands for one of Paddle's modules or classes, and exposes only the listed members.

    They go by their names without the outer underscores, or by the keyword that they are given. A
    class's methods are unbound, so `op._set_attr(...)` is `op_desc.set_attr(op, ...)`.
    """

    def __init__(self, owner: str, names: str, **renamed: str) -> None:
        self.owner = owner
        self.names = {name.strip("_"): name for name in names.split()} | renamed

    def __getattr__(self, alias: str) -> Any:
        if alias not in self.names:
            raise AttributeError(f"internals.py does not list {alias} for {self.owner}")
        return vars(self).setdefault(alias, self._look_up(self.names[alias]))

    def override(self, replacement: Function) -> Function:
        """Puts the function in place of the member of its name. This object keeps the original."""
        self.wrap(replacement.__name__, lambda stock: replacement)
        return replacement

    def wrap(self, alias: str, wrapper: Callable[[Any], Callable[..., Any]]) -> None:
        """Replaces a member by what `wrapper` makes of the original."""
        stock = getattr(self, alias)
        replacement = functools.wraps(stock)(wrapper(stock))
        owner, name = pkgutil.resolve_name(self.owner), self.names[alias]
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(replacement) if is_static else replacement)

    def missing(self) -> list[str]:
        try:
            owner = pkgutil.resolve_name(self.owner)
        except (ImportError, AttributeError):
            return [self.owner]
        return [f"{self.owner}.{n}" for n in self.names.values() if not self._has(owner, n)]

    def _look_up(self, name: str) -> Any:
        return getattr(pkgutil.resolve_name(self.owner), name)

    def _has(self, owner: Any, name: str) -> bool:
        return hasattr(owner, name)


class Fields(Members):
    """Exposes the attributes that a class's `__init__` sets, as getters that take an instance."""

    def _look_up(self, name: str) -> Any:
        return operator.attrgetter(name)

    def _has(self, owner: Any, name: str) -> bool:
        return name in owner.__init__.__code__.co_names


def missing(needs: Iterable[Members]) -> list[str]:
    return [name for members in dict.fromkeys(needs) for name in members.missing()]


# Flags

flag_table = Members("paddle.base.framework", "_global_flags")
# Each of these modules has its own binding of `set_flags` and `get_flags`.
FLAG_FUNCTION_MODULES = ("paddle", "paddle.base", "paddle.base.framework", "paddle.framework")

# Programs, whatever their IR

core = Members("paddle.base.core", "DataType Place Scope load_op_meta_info_and_register_op")
dense_tensor = Members("paddle.base.core:DenseTensor", "_is_initialized")
libpaddle = Members("paddle.base.libpaddle", "__file__")
PROGRAMS = (flag_table, core, dense_tensor, libpaddle)

# PIR

pir = Members(
    "paddle.pir",
    """CloneOptions IrMapping Program get_current_insertion_point is_fake_value
    register_paddle_dialect set_insertion_point set_insertion_point_after
    set_insertion_point_to_block_end translate_to_pir""",
)
pir_analysis = Members("paddle.base.core:pir", "get_op_inplace_info get_used_external_value")
pir_control = Members("paddle.base.core:pir", "build_if_op cf_yield")
pir_guard = Members("paddle.pir.core", "program_guard")
mode_guard = Members("paddle.base.framework", "_dygraph_guard")
pir_serial = Members("paddle.base.core", "deserialize_pir_program serialize_pir_program")
pir_executor = Members("paddle.base.core", "Job Plan StandaloneExecutor")
fetch_list = Members("paddle.base.core:FetchList", "_move_to_list")
c_ops = Members("paddle._C_ops", "_run_custom_op assign full full_int_array set_value share_data")
pir_ops = Members(
    "paddle._pir_ops",
    """assign cast data fake_channel_wise_dequantize_max_abs fake_dequantize_max_abs fetch full
    sqrt""",
)
PIR = (
    *PROGRAMS,
    *(pir, pir_analysis, pir_guard, mode_guard, pir_serial, pir_executor, fetch_list),
    *(c_ops, pir_ops, pir_control),
)

# The old IR

old_core = Members(
    "paddle.base.core",
    """AttrType Executor ProgramDesc Scalar VarDesc get_op_attrs_default_value get_op_extra_attrs
    kEmptyVarName""",
)
op_desc = Members(
    "paddle.base.core:OpDesc",
    """_block_attr_id _blocks_attr_ids _set_attr _set_bool_attr _set_int32_attr _set_int32s_attr
    _set_int64s_attr""",
)
block_desc = Members("paddle.base.core:BlockDesc", "_remove_op")
old_program = Members("paddle.base.framework:Program", "_sync_with_cpp")
op_protos = Members("paddle.base.framework", "OpProtoHolder")
old_types = Members("paddle.pir.core", "vartype_to_datatype")
OLD_IR = (*PROGRAMS, old_core, op_desc, block_desc, old_program, op_protos, old_types)

# The Executor

executor = Members(
    "paddle.base.executor",
    "_add_pir_fetch_ops _get_program_cache_key",
    cache_key="_get_strong_program_cache_key_for_new_exe",
)
pir_cache = Members(
    "paddle.base.executor:_ExecutorCache",
    "",
    Request="_CachedData",
    look_up="get_pir_program_and_executor",
    build="_get_pir_program_and_executor",
)
pir_cache_fields = Fields(
    "paddle.base.executor:_ExecutorCache", "", memoized="_get_cached_program_and_executor_pir_mode"
)
cache_request = Fields(
    "paddle.base.executor:_ExecutorCache._CachedData", "key place plan program scope"
)

old_executor = Members("paddle.base.executor", "_add_feed_fetch_ops")
old_cache = Members(
    "paddle.base.executor:_ExecutorCache",
    "",
    Request="_CachedData",
    look_up="get_program_and_executor",
    build="_get_program_and_executor",
)
old_cache_fields = Fields(
    "paddle.base.executor:_ExecutorCache", "", memoized="_get_cached_program_and_executor"
)
old_program_fields = Fields("paddle.base.framework:Program", "_pipeline_opt")
compiled_program = Fields("paddle.base.compiler:CompiledProgram", "_program")

# Building a backward pass

vjp = Members("paddle.base.core", "call_vjp")
ir_backward = Members("paddle.autograd.ir_backward", "calc_gradient_helper")

# Saved models

protos = Members("paddle.base.proto.framework_pb2", "VarType")
saved_program = Members("paddle.base.core", "ProgramDesc VarDesc")

# paddle.nn.quant

quantiser = Members("paddle._C_ops", "weight_quantize")

# to_static

_PARTIAL_PROGRAM = "paddle.jit.dy2static.pir_partial_program"
program_layer = Members(
    f"{_PARTIAL_PROGRAM}:PartialProgramLayer",
    "_prepare_attributes infer_program origin_runnable_program program run_impl train_program",
)
program_layer_caches = Fields(
    f"{_PARTIAL_PROGRAM}:PartialProgramLayer", "_prog_attrs_map_cache _scope_cache"
)
runnable_program = Members(
    f"{_PARTIAL_PROGRAM}:RunnableProgram",
    """_get_name_value_map_from_program backward_program forward_program out_grad_values out_values
    param_grad_values param_values x_grad_values x_values""",
)
autograd = Members("paddle.base.core:eager", "run_backward run_partial_grad")
sot = Members("paddle.base.core", "eval_frame_skip_file_prefix set_eval_frame")

# Dygraph

eager_core = Members("paddle.base.core", "DenseTensor")
tensor_reads = Members("paddle:Tensor", "_getitem_from_offset numpy")
tensor_indexing = Members("paddle:Tensor", "_getitem_dygraph")
tensor_address = Members("paddle:Tensor", "data_ptr")
dense_loans = Members("paddle.base.core:DenseTensor", "__array__ _to_dlpack _to_dlpack_versioned")
dense_address = Members("paddle.base.core:DenseTensor", "_ptr")
map_fetcher = Members("paddle.io.dataloader.fetcher:_MapDatasetFetcher", "fetch")
iterable_fetcher = Members("paddle.io.dataloader.fetcher:_IterableDatasetFetcher", "fetch")
_LOADERS = "paddle.io.dataloader.dataloader_iter"
thread_loader = Members(f"{_LOADERS}:_DataLoaderIterSingleProcess", "__next__")
process_loader = Members(f"{_LOADERS}:_DataLoaderIterMultiProcess", "__next__")
framework = Members("paddle.base.framework", "EagerParamBase")
parameter_maker = Members("paddle.base.framework:EagerParamBase", "__init__")
parameter = Members("paddle.base.framework:EagerParamBase", "_grad_ivar clear_gradient")
