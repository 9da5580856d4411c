"""The objects that every member holds alike: how they are compared, sent and restored."""

import hashlib
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._errors import backend_error


def _shape(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype}"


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


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor."""
    return tensor.reshape(-1).view(torch.uint8)


def _is_dense(item: object) -> bool:
    is_plain = type(item) in (Tensor, nn.Parameter)
    return (
        is_plain
        and isinstance(item, Tensor)
        and item.layout is torch.strided
        and not item.is_quantized
    )


class _Packer(pickle.Pickler):
    """Leaves dense tensors out of the pickle, so that they can travel without a copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._places: dict[tuple[object, ...], int] = {}

    def persistent_id(self, item: Any) -> int | None:
        if not _is_dense(item):
            return None
        # Tied weights travel once.
        key = (item.device, item.data_ptr(), item.dtype, item.shape, item.stride())
        if key not in self._places:
            self._places[key] = len(self.tensors)
            self.tensors.append(item.detach())
        return self._places[key]


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, place: int) -> Tensor:
        return self._tensors[place]


class Parcel:
    """One object's state on its way: a pickle, and the tensors that it refers to, all on the host."""

    def __init__(self, outline: bytes, tensors: list[Tensor] | None = None) -> None:
        """Without `tensors`, it makes room for them."""
        self.outline = outline
        self._pickle, kinds = pickle.loads(outline)
        self._were_on_gpu = [is_on_gpu for _, _, is_on_gpu in kinds]
        if tensors is None:
            tensors = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype, _ in kinds]
        self.tensors = tensors

    @classmethod
    def of(cls, value: object) -> "Parcel":
        file = io.BytesIO()
        packer = _Packer(file)
        packer.dump(value)
        kinds = [(tuple(each.shape), each.dtype, each.is_cuda) for each in packer.tensors]
        tensors = [each.cpu().resolve_conj().contiguous() for each in packer.tensors]
        return cls(pickle.dumps((file.getvalue(), kinds)), tensors)

    def open(self, keep_on_host: bool) -> Any:
        may_move = torch.cuda.is_available() and not keep_on_host
        places = zip(self.tensors, self._were_on_gpu, strict=True)
        tensors = [each.cuda() if was_on_gpu and may_move else each for each, was_on_gpu in places]
        return _Unpacker(io.BytesIO(self._pickle), tensors).load()


class State:
    def __init__(self, items: Mapping[str, Any]) -> None:
        if not isinstance(items, Mapping):
            raise TypeError(
                f'the state is a {type(items).__name__}: expected a dict such as {{"model": model}}'
            )
        for name, item in items.items():
            if not (isinstance(item, Tensor | dict | list) or hasattr(item, "load_state_dict")):
                raise TypeError(
                    f"the state's {name!r} is of type {type(item).__name__}: expected a tensor, a dict, a "
                    "list, or an object with state_dict and load_state_dict"
                )
            if isinstance(item, nn.parallel.DistributedDataParallel):
                raise TypeError(
                    f"the state's {name!r} is wrapped in DDP: expected the model itself"
                )
        self._items = dict(sorted(items.items()))

    def description(self) -> dict[str, str]:
        return dict(part for name, item in self._items.items() for part in _describe(name, item))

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
        def value(item: Any) -> object:
            return item.state_dict() if hasattr(item, "load_state_dict") else item

        return [Parcel.of(value(item)) for item in self._items.values()]

    def load(self, parcels: list[Parcel]) -> None:
        for item, parcel in zip(self._items.values(), parcels, strict=True):
            # These copy their values to wherever they already are.
            value = parcel.open(keep_on_host=isinstance(item, Tensor | nn.Module))
            if hasattr(item, "load_state_dict"):
                item.load_state_dict(value)
            elif isinstance(item, Tensor):
                item.detach().copy_(value)
            elif isinstance(item, dict):
                item.clear()
                item.update(value)
            else:
                item[:] = value

    def buffers(self) -> list[Tensor]:
        """The state that a forward pass changes, such as the statistics of batch normalisation."""
        found = {}
        for item in self._items.values():
            for module in item.modules() if isinstance(item, nn.Module) else []:
                for name, buffer in module.named_buffers(recurse=False):
                    if name not in module._non_persistent_buffers_set and _is_dense(buffer):
                        found[id(buffer)] = buffer
        return list(found.values())
