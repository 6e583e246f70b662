"""Undo what running a model does to it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from steadyloop.profiling.tensors import storages_in
from steadyloop.randomness import forked


class WriteGuard(TorchDispatchMode):
    """Copy a tensor's memory just before an operator first writes to it, so that untouched weights need no copy."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Iterable[Tensor], undo: ExitStack) -> None:
        super().__init__()
        self._untouched = {id(storage): storage for storage in storages_in(list(tensors))}
        self._undo = undo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (schema := getattr(func, "_schema", None)) and schema.is_mutable:
            for index, argument in enumerate(schema.arguments):
                if argument.alias_info and argument.alias_info.is_write:
                    for storage in storages_in(args[index] if index < len(args) else kwargs.get(argument.name)):
                        if self._untouched.pop(id(storage), None) is not None and storage.device.type != "meta":
                            self._undo.callback(storage.copy_, storage.clone())
        return func(*args, **kwargs)


@contextmanager
def preserved(model: nn.Module) -> Iterator[WriteGuard]:
    """Put back the model's attributes, its buffers and the RNGs, and the weights written under the yielded guard."""
    with forked(), ExitStack() as undo:
        guarded: list[Tensor] = list(model.parameters())
        for parameter in guarded:
            undo.callback(setattr, parameter, "data", parameter.data)
        # The model runs on copies of its buffers: batch norm writes to them without declaring it, and writing old
        # values back would spoil a graph that still awaits its backward pass.
        copies = {id(buffer): buffer.detach().clone() for buffer in model.buffers()}
        for module in model.modules():
            for value in (vars(module), *vars(module).values()):
                if isinstance(value, Tensor):
                    guarded.append(value)
                elif type(value) in (dict, OrderedDict, list, set):
                    undo.callback(_refill, value, value.copy())
            for name, buffer in list(module._buffers.items()):
                if buffer is not None and id(buffer) in copies:
                    undo.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = copies[id(buffer)]
        yield WriteGuard(guarded, undo)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)
