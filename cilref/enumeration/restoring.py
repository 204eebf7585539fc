"""A record of all that a model holds, from which it is put back after it has been measured.

A forward pass may store a tensor, keep a feature map or update a buffer. So the record covers each
module's attributes, whatever lies in their lists, dicts and objects, and the values of tensors.
"""

import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader, Dataset

# A function may name a whole program and its data. These bound what is taken for its model.
_REACH = 2  # objects and functions in a row, on the way from the function or from a module
_LONGEST = 10_000  # items in a list or a dict
_LARGEST = 2**22  # elements in a tensor or an array that no module owns
_PLAIN = {type(None), bool, int, float, str}
_CONTAINERS = (dict, OrderedDict, set, list, deque)
_TENSORS = (Tensor, nn.Parameter)


class Snapshot:
    """What a module owns is always restored. What a function or a hook names is restored only where
    a tensor has changed, so that a user's own log of the calls is kept.
    """

    def __init__(self) -> None:
        self.scripts: list[Any] = []  # the TorchScript modules and functions that it has met
        self._seen: dict[int, Any] = {}  # it holds them, so that no id is used again
        self._undo: list[Callable[[], object]] = []
        self._empty: list[Any] = []  # such as a module's dozen dicts of hooks

    def add(self, model: Any) -> None:
        """Record a module or a function. What is already recorded stays as it was first seen."""
        if id(model) not in self._seen:
            with torch._C.DisableTorchFunction():
                self._visit(model, _REACH, owned=False)

    def restore(self) -> None:
        with torch._C.DisableTorchFunction():
            for container in filter(None, self._empty):
                container.clear()
            for undo in reversed(self._undo):  # so the oldest record of a value wins
                undo()

    def _visit_all(self, items: Iterable[Any], reach: int, owned: bool) -> None:
        """A network holds a thousand items, of which most are numbers or empty dicts of hooks."""
        for item in items:
            kind = type(item)
            if kind in _PLAIN or id(item) in self._seen:
                continue
            if owned and kind in _CONTAINERS and not item:
                self._empty.append(item)
            else:
                self._visit(item, reach, owned)

    def _visit(self, x: Any, reach: int, owned: bool) -> None:
        if id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if type(x) in _TENSORS:
            self._tensor(x, owned)
        elif isinstance(x, nn.Module):
            self._module(x)
        elif isinstance(x, _CONTAINERS):
            self._container(x, reach, owned)
        elif isinstance(x, tuple):
            self._visit_all(x, reach, owned)
        elif isinstance(x, np.ndarray):
            if x.flags.writeable and x.size <= _LARGEST:
                self._undo.append(partial(np.copyto, x, x.copy()))
        elif isinstance(x, torch.Generator):
            self._undo.append(partial(x.set_state, x.get_state()))
        elif isinstance(x, torch.jit.ScriptFunction):
            self.scripts.append(x)
        elif isinstance(x, torch.ScriptMethod):
            self._visit(torch.jit._recursive.wrap_cpp_module(x.owner), reach, owned)
        elif isinstance(x, MethodType):
            self._visit_all([x.__self__, x.__func__], reach, owned=False)
        elif isinstance(x, partial):
            self._visit_all([x.func, x.args, x.keywords], reach, owned=False)
        elif reach and isinstance(x, FunctionType):
            self._function(x, reach - 1)
        elif reach and _may_hold_state(x):
            is_modules_own = owned and reach == _REACH  # and not that of an object in between
            self._visit(vars(x), reach - 1, is_modules_own)

    def _module(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self._script(module)
        elif not isinstance(module, LazyModuleMixin):  # its first call makes it another class
            self._container(vars(module), _REACH, owned=True)
            self._visit(type(module).forward, _REACH, owned=False)
        self._visit_all(module._modules.values(), _REACH, owned=True)

    def _script(self, module: Any) -> None:
        """Its attributes live in C++."""
        self.scripts.append(module)
        inner = module._c
        kind: Any = torch._C.ConcreteModuleType.from_jit_type(inner._type())
        for name in kind.get_attributes():
            value = inner.getattr(name)
            if isinstance(value, Tensor | int | float | list | dict):
                self._visit(value, 0, owned=True)
                self._undo.append(partial(inner.setattr, name, value))

    def _container(self, container: Any, reach: int, owned: bool) -> None:
        items = _items(container)
        keys = list(container) if isinstance(container, dict) else None
        self._undo.append(partial(_restore_container, container, keys, items, owned))
        if len(items) <= _LONGEST:
            self._visit_all(items, reach, owned)

    def _tensor(self, tensor: Tensor, owned: bool) -> None:
        is_plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
        if is_plain and (owned or tensor.numel() <= _LARGEST):
            data = tensor.data  # a write through it leaves the user's autograd graphs valid
            gradient = tensor.grad if tensor.is_leaf else None
            self._undo.append(partial(_restore_tensor, tensor, data, data.clone(), gradient))

    def _function(self, function: FunctionType, reach: int) -> None:
        """Its defaults, the variables that it closes over, and the globals that it names."""
        self._visit_all([function.__defaults__, function.__kwdefaults__], reach, owned=False)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                self._undo.append(partial(_restore_cell, cell, cell.cell_contents))
                self._visit(cell.cell_contents, reach, owned=False)
        scope = function.__globals__
        for name in function.__code__.co_names:
            if name in scope:
                self._undo.append(partial(_restore_global, scope, name, scope[name]))
                self._visit(scope[name], reach, owned=False)


def _may_hold_state(x: Any) -> bool:
    """Data is no part of a model, and nor are Python's own loggers, queues and threads."""
    if isinstance(x, type | ModuleType | Tensor | Dataset | DataLoader):
        return False
    package = type(x).__module__.partition(".")[0]
    is_users = isinstance(x, SimpleNamespace) or package not in sys.stdlib_module_names
    return is_users and type(getattr(x, "__dict__", None)) is dict


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _restore_container(
    container: Any, keys: list[Any] | None, items: list[Any], owned: bool
) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(is_, now, items)):
        return
    if not owned and _tensor_ids(now) == _tensor_ids(items):
        return
    container.clear()
    if keys is not None:
        for key, item in zip(keys, items, strict=True):
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor, gradient: Tensor | None) -> None:
    """`data` is the memory that the tensor had, and `values` is what that memory held."""
    if _memory(tensor) != _memory(data):
        with torch.inference_mode(data.is_inference()):
            tensor.data = data
    with suppress(RuntimeError):  # an expanded tensor can be changed by no one
        if not torch.equal(data, values):
            with torch.inference_mode(data.is_inference()):
                data.copy_(values)
    if tensor.is_leaf and tensor.grad is not gradient:
        tensor.grad = gradient


def _tensor_ids(x: Any, depth: int = 3) -> list[int]:
    if isinstance(x, Tensor):
        return [id(x)]
    if depth and isinstance(x, dict | list | tuple):
        return [found for item in _items(x) for found in _tensor_ids(item, depth - 1)]
    return []


def _restore_cell(cell: CellType, value: Any) -> None:
    if cell.cell_contents is not value and _tensor_ids(cell.cell_contents):
        cell.cell_contents = value


def _restore_global(scope: dict[str, Any], name: str, value: Any) -> None:
    if scope.get(name) is not value and _tensor_ids(scope.get(name)):
        scope[name] = value


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
