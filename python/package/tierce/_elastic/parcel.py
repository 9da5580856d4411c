"""An object on its way to another rank: a pickle, and tensors that travel without a copy."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor."""
    return tensor.reshape(-1).view(torch.uint8)


def is_dense(item: object) -> bool:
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
        if not is_dense(item):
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


def check_packable(value: object) -> None:
    """Raises what packing the value would, but copies no tensor."""
    _Packer(io.BytesIO()).dump(value)
