"""One trace of a module by `torch.export`, reduced to operations that jaxpar has, or refused with the user's line."""

import contextlib
import io
import logging
import operator
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from jaxpar._errors import InputError, users_line
from jaxpar.pytorch._functions import traced_apply
from jaxpar.pytorch._layers import LAYERS
from jaxpar.pytorch._loops import RefusingLongLoops
from jaxpar.pytorch._operations import ELEMENTWISE, OPERATIONS

KNOWN = {*ELEMENTWISE, *OPERATIONS, *LAYERS}
_CHECKS = ("_assert", "sym_constrain_range")
_OF_THE_DATA = "gives a size or a Python number that depends on the data. Keep a mask instead, and use torch.where"
_ADVICE = dict.fromkeys(
    ("nonzero", "masked_select", "_local_scalar_dense", "item", "_unique2", "bincount"), _OF_THE_DATA
)
_ADVICE |= {"repeat_interleave": _OF_THE_DATA, "cond": "is a branch. Compute both sides, and use torch.where"}
_ADVICE |= {"_pack_padded_sequence": "packs by lengths. Run the layer on the padded rows, and mask its outputs"}


@torch.library.custom_op("jaxpar::stop_gradient", mutates_args=())
def _stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone()


_stop_gradient.register_fake(lambda x: torch.empty_like(x))


def name_of(node: Any) -> str | None:
    """The name of a node's operation, whichever its overload. Python's arithmetic on sizes has none."""
    is_operation = node.op == "call_function" and isinstance(node.target, torch._ops.OperatorBase)
    return node.target.__name__.partition(".")[0] if is_operation else None


def line_of(node: Any) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    if frames and frames[-1][0].startswith("<eval_with_key>"):  # PyTorch has lost the user's line.
        return "a line inside of torch.while_loop"
    return users_line((file, int(line)) for file, line in reversed(frames))


class Flat(torch.nn.Module):
    """Calls a module with a list of tensors, and returns a list. It notes how the result is put together."""

    def __init__(self, module: torch.nn.Module, arguments: Callable[[Sequence[Any]], Any], notes: list[Any]) -> None:
        super().__init__()
        self.module, self._arguments, self._note = module, arguments, notes.append

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = self._arguments(tensors)
        with RefusingLongLoops() if torch.compiler.is_exporting() else contextlib.nullcontext():
            leaves, structure = pytree.tree_flatten(self.module(*args, **kwargs))
        # Any other object, such as a cache of transformers, would hold the tensors of the trace.
        plain = [x if isinstance(x, int | float | str) else ... if torch.is_tensor(x) else None for x in leaves]
        self._note((plain, structure))
        return [leaf for leaf in leaves if torch.is_tensor(leaf)]


@dataclass(frozen=True)
class Graph:
    """A program of known operations, which changes no tensor in place, and the form of the module's result."""

    program: torch.export.ExportedProgram
    leaves: list[Any]
    structure: Any

    @classmethod
    def of(cls, flat: Flat, notes: list[Any], inputs: Sequence[torch.Tensor], free: Sequence[Sequence[int]]) -> "Graph":
        """`free` has for each input the axes whose size may change."""
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free)
        with _explaining():
            program = torch.export.export(flat, tuple(inputs), dynamic_shapes=(shapes,) if any(free) else None)
            _mark_stopped_gradients(program)
            table: dict[Any, Any] = torch.export.default_decompositions().materialize()
            kept = {op: rule for op, rule in table.items() if op.__name__.partition(".")[0] not in KNOWN}
            program = _without_checks(program.run_decompositions(kept))
            if missing := _missing(program):  # PyTorch may know how to write these with others.
                rules = torch._decomp.decomposition_table
                more = {node.target: rules[node.target] for node in missing if node.target in rules}
                if not more or _missing(program := _without_checks(program.run_decompositions(kept | more))):
                    raise _refusal(missing)
        return cls(program, *notes[-1])

    @property
    def inputs(self) -> list[Any]:
        """The placeholders of the arrays that the module is called with."""
        own = self.program.graph_signature.user_inputs
        return [node for node in self.program.graph.nodes if node.op == "placeholder" and node.name in own]

    def fits(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        """Whether PyTorch would have taken the same way for these shapes. One row counts as two.

        A device may hold a single row of a larger batch, and `squeeze()` or a batch norm must not notice.
        """
        traced = [size for node in self.inputs for size in node.meta["val"].shape]
        pairs = list(zip(traced, (size for shape in shapes for size in shape), strict=True))
        free = [(own.node, size) for own, size in pairs if isinstance(own, torch.SymInt)]
        values = {node.expr: size for node, size in free if node.expr.is_symbol}
        if any(size != (own.node.expr.subs(values) if isinstance(own, torch.SymInt) else own) for own, size in pairs):
            return False
        values = {symbol: max(size, 2) for symbol, size in values.items()}
        guards = (free[0][0].shape_env.replace(guard.expr) for guard in free[0][0].shape_env.guards) if free else ()
        return all(guard.subs(values) != False for guard in guards)  # noqa: E712 (These are SymPy's booleans.)

    def result_of(self, outputs: Sequence[Any]) -> Any:
        rest = iter(outputs)
        return pytree.tree_unflatten([next(rest) if leaf is ... else leaf for leaf in self.leaves], self.structure)


def _mark_stopped_gradients(program: Any) -> None:
    """PyTorch's decompositions drop `detach` and `no_grad`, since they aren't meant to be differentiated."""
    buffers, stop = program.graph_signature.inputs_to_buffers, torch.ops.jaxpar.stop_gradient.default
    for module in program.graph_module.modules():
        for node in list(module.graph.nodes):
            source = node.args[0] if node.op == "call_function" and node.args else None
            is_detached = name_of(node) in ("detach", "detach_") and getattr(source, "name", None) not in buffers
            is_result = node.target is operator.getitem and name_of(source) == "wrap_with_set_grad_enabled"
            is_stopped = is_detached or (is_result and not source.args[0])  # type: ignore[union-attr]
            if is_stopped and torch.is_tensor(value := node.meta.get("val")) and value.is_floating_point():
                with module.graph.inserting_after(node):
                    stopped = module.graph.call_function(stop, (node,))
                stopped.meta = dict(node.meta)
                node.replace_all_uses_with(stopped, lambda user, stopped=stopped: user is not stopped)
                if module is program.graph_module:
                    program.graph_signature.replace_all_uses(node.name, stopped.name)
        module.recompile()


def _without_checks(program: Any) -> Any:
    for module in program.graph_module.modules():
        for node in [node for node in module.graph.nodes if (name_of(node) or "").startswith(_CHECKS)]:
            module.graph.erase_node(node)
        module.graph.eliminate_dead_code()
        module.recompile()
    return program


def _missing(program: Any) -> list[Any]:
    nodes = (node for module in program.graph_module.modules() for node in module.graph.nodes)
    return [node for node in nodes if (name := name_of(node)) and name not in KNOWN]


def _refusal(missing: list[Any]) -> InputError:
    usual = "has no translation. Write it with other operations of PyTorch"
    found = dict.fromkeys((str(name_of(node)), line_of(node)) for node in missing)
    lines = [f"\n- {name} at {line} {_ADVICE.get(name, usual)}." for name, line in found]
    return InputError(f"jaxpar can't run these operations of the module:{''.join(lines)}")


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    names = ["torch.export._trace", *logging.root.manager.loggerDict]
    loggers = [logging.getLogger(name) for name in names if name.startswith("torch.")]
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))  # PyTorch prints the graph before an error.
        for logger in loggers:
            stack.enter_context(mock.patch.object(logger, "disabled", True))
        stack.enter_context(mock.patch.object(torch.autograd.Function, "apply", classmethod(traced_apply)))
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            frames = [(frame.filename, frame.lineno) for frame in reversed(traceback.extract_tb(error.__traceback__))]
            cause = str(error).strip().partition("\n")[0][:300]
            if "DataDependent" in type(error).__name__ or "data-dependent" in cause:
                cause = "Python's own code reads a value of the data. Keep it a tensor, and choose with torch.where"
            raise InputError(f"The module can't be traced at {users_line(frames)}: {cause.rstrip('.')}.") from error
