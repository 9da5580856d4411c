"""The objects that every member holds alike: how they are compared, saved and restored."""

import hashlib
import itertools
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._errors import backend_error
from .parcel import Parcel, check_packable, is_dense


def _shape(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype}"


def _is_stateful(item: object) -> bool:
    return hasattr(item, "load_state_dict")


def _fixtures(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    """Yields the parameters and the stateful objects in an item, however deep in its containers.

    Every rank must have these in the same places. A container's other contents may come and go.
    """
    if _is_stateful(item) or isinstance(item, nn.Parameter):
        yield name, item
    elif isinstance(item, dict | list | tuple):
        for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
            if not isinstance(inner, int | float | str):
                yield from _fixtures(f"{name}[{key!r}]", inner)


def _describe(name: str, item: Any) -> Iterator[tuple[str, str]]:
    """Yields the parts that must match. An optimizer's own tensors appear only with its first step."""
    if isinstance(item, Tensor):
        yield name, _shape(item)
    elif isinstance(item, nn.Module):
        for key, value in item.state_dict().items():
            yield f"{name}.{key}", _shape(value) if isinstance(value, Tensor) else "an object"
    else:
        yield name, f"of type {type(item).__name__}"
    if isinstance(item, Optimizer):
        for number, group in enumerate(item.param_groups):
            for place, parameter in enumerate(group["params"]):
                yield f"{name}.param_groups[{number}][{place}]", _shape(parameter)


def _snapshot(item: Any) -> Any:
    """Returns the item, with each stateful object in it replaced by its state."""
    if _is_stateful(item):
        return item.state_dict()
    if not any(_is_stateful(fixture) for _, fixture in _fixtures("", item)):
        return item
    if isinstance(item, dict):
        return {key: _snapshot(inner) for key, inner in item.items()}
    return [_snapshot(inner) for inner in item]


def _restore(item: Any, value: Any, written: set[int]) -> Any:
    """Gives `item` the value of a snapshot, in place where it can. Returns what is to stand in its place.

    `written` has the ids of what has been restored so far. An object that stands in two places on
    this rank, as in `[zeros] * 2`, cannot take two values.
    """
    is_repeated = id(item) in written
    written.add(id(item))
    if _is_stateful(item):
        item.load_state_dict(value)
    elif isinstance(item, Tensor) and isinstance(value, Tensor) and _shape(item) == _shape(value):
        if is_repeated and not isinstance(item, nn.Parameter):
            return item if torch.equal(item, value.to(item.device)) else value
        item.detach().copy_(value)
    elif is_repeated and not any(_fixtures("", item)):
        return value
    elif isinstance(item, dict) and isinstance(value, dict):
        merged = {key: _restore(item.get(key), new, written) for key, new in value.items()}
        item.clear()
        item.update(merged)
    elif isinstance(item, list | tuple) and isinstance(value, list | tuple):
        olds = itertools.chain(item, itertools.repeat(None))
        parts = [_restore(old, new, written) for old, new in zip(olds, value, strict=False)]
        if isinstance(item, tuple):
            # A named tuple is made in its own way.
            return getattr(item, "_make", type(item))(parts)
        item[:] = parts
    else:
        return value
    return item


class State:
    def __init__(self, items: Mapping[str, Any]) -> None:
        if not isinstance(items, Mapping):
            raise TypeError(
                f'the state is a {type(items).__name__}: expected a dict such as {{"model": model}}'
            )
        self._items = dict(sorted(items.items()))
        self._fixtures = dict(part for pair in self._items.items() for part in _fixtures(*pair))
        for name, item in self._fixtures.items():
            if isinstance(item, nn.parallel.DistributedDataParallel):
                raise TypeError(
                    f"the state's {name!r} is wrapped in DDP: expected the model itself"
                )
        for name, item in self._items.items():
            if not (isinstance(item, Tensor | dict | list) or _is_stateful(item)):
                raise TypeError(
                    f"the state's {name!r} is of type {type(item).__name__}: expected a tensor, a dict, a "
                    "list, or an object with state_dict and load_state_dict"
                )
            # This would otherwise fail only once a newcomer has come, and would end the job.
            try:
                check_packable(_snapshot(item))
            except (pickle.PicklingError, AttributeError, TypeError) as cause:
                raise TypeError(f"the state's {name!r} cannot be pickled: {cause}") from cause

    def description(self) -> dict[str, str]:
        items = self._items | self._fixtures
        return dict(part for name, item in items.items() for part in _describe(name, item))

    def digest(self) -> int:
        text = repr(sorted(self.description().items()))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")

    def refusal(self, theirs: Mapping[str, str]) -> dist.DistBackendError:
        """For a rank whose description is not the job's."""
        own = self.description()
        key = next(key for key in (*theirs, *own) if own.get(key) != theirs.get(key))
        return backend_error(
            f"this rank cannot join, since its state does not match the job's: {key} is "
            f"{own.get(key, 'missing')} here, and {theirs.get(key, 'missing')} in the job"
        )

    def pack(self) -> list[Parcel]:
        return [Parcel.of(_snapshot(item)) for item in self._items.values()]

    def load(self, parcels: list[Parcel]) -> None:
        for item, parcel in zip(self._items.values(), parcels, strict=True):
            # These copy their values to wherever they already are.
            value = parcel.open(keep_on_host=isinstance(item, Tensor | nn.Module))
            _restore(item, value, set())

    def buffers(self) -> list[Tensor]:
        """The state that a forward pass changes, such as the statistics of batch normalisation."""
        found = {}
        for item in self._fixtures.values():
            for module in item.modules() if isinstance(item, nn.Module) else []:
                for name, buffer in module._buffers.items():
                    is_kept = name not in module._non_persistent_buffers_set
                    if is_kept and buffer is not None and is_dense(buffer):
                        found[id(buffer)] = buffer
        return list(found.values())

    def clear_gradients(self) -> None:
        for item in (self._items | self._fixtures).values():
            if isinstance(item, nn.Module | Optimizer):
                item.zero_grad(set_to_none=True)
            elif isinstance(item, Tensor):
                item.grad = None
