"""Each of PyTorch's calls on dense tensors, in terms of the library's."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ._native import Request
from ._plan import Plan, Refusal, counts, only, overlap, scale

Tensors = Sequence[Tensor]
T = TypeVar("T")


def _for_each_rank(plan: Plan, what: str, items: Sequence[T]) -> Sequence[T]:
    if len(items) != plan.size:
        raise Refusal(f"{len(items)} {what}: expected one for each of the {plan.size} ranks")
    return items


def _one_list(plan: Plan, lists: Sequence[Tensors]) -> Tensors:
    if len(lists) != 1:
        raise Refusal(f"{len(lists)} lists of tensors: expected one")
    return _for_each_rank(plan, "tensors", lists[0])


def _alike(tensors: Tensors, own: Tensor) -> Tensors:
    if any(tensor.numel() != own.numel() for tensor in tensors):
        lengths = [tensor.numel() for tensor in tensors]
        raise Refusal(f"tensors of {lengths} elements: expected {own.numel()} in each")
    return tensors


def _pairs(outputs: Tensors, inputs: Tensors) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise Refusal(f"{len(inputs)} inputs and {len(outputs)} outputs: expected as many")
    return list(zip(outputs, inputs, strict=True))


def _rank(plan: Plan, what: str, rank: int) -> int:
    if not 0 <= rank < plan.size:
        raise Refusal(f"{what} {rank}: expected a rank from 0 to {plan.size - 1}")
    return rank


def _reduced(plan: Plan, op: ReduceOp, data: Tensor, in_place: bool) -> tuple[str, Tensor]:
    """The library's operation, and the data to give it."""
    name, factor = plan.operation(op, data)
    if factor is None:
        return name, data
    with torch.inference_mode():
        return name, (data if in_place else data.clone()).mul_(factor)


def barrier(plan: Plan) -> None:
    plan.add(Request.barrier())


def all_reduce(plan: Plan, tensors: Tensors, op: ReduceOp) -> None:
    name, data = _reduced(plan, op, plan.update(only(tensors)), in_place=True)
    plan.add(Request.all_reduce(name), target=data)


def all_reduce_coalesced(plan: Plan, tensors: Tensors, op: ReduceOp) -> None:
    for _, run in itertools.groupby(tensors, lambda tensor: tensor.dtype):
        alike = list(run)
        data = plan.update(alike[0]) if len(alike) == 1 else plan.spread(alike, plan.join(alike))
        name, data = _reduced(plan, op, data, in_place=True)
        plan.add(Request.all_reduce(name), target=data)


def broadcast(plan: Plan, tensors: Tensors, root: int) -> None:
    tensor = only(tensors)
    if _rank(plan, "root", root) == plan.rank:
        plan.results.append(tensor)
        plan.add(Request.broadcast(root), plan.read(tensor))
    else:
        plan.add(Request.broadcast(root), target=plan.write(tensor))


def reduce(plan: Plan, tensors: Tensors, op: ReduceOp, root: int) -> None:
    tensor, is_root = only(tensors), _rank(plan, "root", root) == plan.rank
    data = plan.update(tensor) if is_root else plan.read(tensor)
    name, data = _reduced(plan, op, data, in_place=is_root)
    plan.results = [tensor]
    if is_root:
        plan.add(Request.reduce(name, root), target=data)
    else:
        plan.add(Request.reduce(name, root), data)


def all_gather(plan: Plan, outputs: Sequence[Tensors], inputs: Tensors) -> None:
    shares = _one_list(plan, outputs)
    lengths = counts(shares)
    is_even = len(set(lengths)) == 1
    request = Request.all_gather() if is_even else Request.all_gather_varying(lengths)
    plan.add(request, plan.read(only(inputs)), plan.spread(shares))


def all_gather_coalesced(plan: Plan, outputs: Sequence[Tensors], inputs: Tensors) -> None:
    lengths = [tensor.numel() for tensor in inputs]
    for share in _for_each_rank(plan, "lists of outputs", outputs):
        if (found := [tensor.numel() for tensor in share]) != lengths:
            raise Refusal(f"outputs of {found} elements: expected {lengths}, as its inputs have")
    plan.add(Request.all_gather(), plan.join(inputs), plan.spread([*itertools.chain(*outputs)]))


def all_gather_single(plan: Plan, outputs: Tensors, inputs: Tensors) -> None:
    for output, own in _pairs(outputs, inputs):
        source, target = plan.read(own), plan.write(output)
        if (
            overlap(source, target)
            and source.data_ptr() == target.data_ptr() + plan.rank * source.nbytes
            and (source.dtype, source.nbytes * plan.size) == (target.dtype, target.nbytes)
        ):
            plan.add(Request.all_gather(), target=target)
        else:
            plan.add(Request.all_gather(), source, target)


def reduce_scatter(plan: Plan, outputs: Tensors, inputs: Sequence[Tensors], op: ReduceOp) -> None:
    shares, output = _one_list(plan, inputs), only(outputs)
    name, data = _reduced(plan, op, plan.join(shares), in_place=True)
    lengths = [share.numel() for share in shares]
    if len(set(lengths)) == 1:
        plan.add(Request.reduce_scatter(name), data, plan.write(output))
        return
    if (output.numel(), output.dtype) != (lengths[plan.rank], data.dtype):
        raise Refusal(f"an output unlike its input for rank {plan.rank}, in length or type")
    for root, share in enumerate(data.split_with_sizes(lengths)):
        if root == plan.rank:
            plan.add(Request.reduce(name, root), target=plan.spread([output], share))
        else:
            plan.add(Request.reduce(name, root), share)


def reduce_scatter_single(plan: Plan, outputs: Tensors, inputs: Tensors, op: ReduceOp) -> None:
    for output, whole in _pairs(outputs, inputs):
        name, source = _reduced(plan, op, plan.read(whole), in_place=False)
        # Of two that overlap, the output is the smaller to stage.
        is_inside = overlap(source, plan.check(output))
        target = plan.spread([output]) if is_inside else plan.write(output)
        plan.add(Request.reduce_scatter(name), source, target)


def all_to_all(plan: Plan, outputs: Tensors, inputs: Tensors) -> None:
    sent = counts(_for_each_rank(plan, "inputs", inputs))
    expected = counts(_for_each_rank(plan, "outputs", outputs))
    plan.add(Request.all_to_all(sent, expected), plan.join(inputs), plan.spread(outputs))


def _split(plan: Plan, what: str, tensor: Tensor, rows: Sequence[int]) -> list[int]:
    height = tensor.size(0) if tensor.dim() else 1
    if not rows and height % plan.size:
        raise Refusal(f"an {what} of {height} rows: expected a multiple of the {plan.size} ranks")
    rows = _for_each_rank(plan, f"{what} splits", rows or [height // plan.size] * plan.size)
    if min(rows) < 0 or sum(rows) != height:
        raise Refusal(f"{what} splits {rows}: expected counts that add up to its {height} rows")
    width = tensor.numel() // max(height, 1) * scale(tensor)
    return [count * width for count in rows]


def all_to_all_single(
    plan: Plan, output: Tensor, whole: Tensor, expected: Sequence[int], sent: Sequence[int]
) -> None:
    # Always with counts, since one rank may list equal splits where another lists none.
    source, target = plan.read(whole), plan.write(output)
    splits = _split(plan, "input", whole, sent), _split(plan, "output", output, expected)
    plan.add(Request.all_to_all(*splits), source, target)


def gather(plan: Plan, outputs: Sequence[Tensors], inputs: Tensors, root: int) -> None:
    own, is_root = only(inputs), _rank(plan, "root", root) == plan.rank
    target = plan.spread(_alike(_one_list(plan, outputs), own)) if is_root else None
    plan.add(Request.gather(root), plan.read(own), target)


def gather_single(plan: Plan, output: Tensor, own: Tensor, root: int) -> None:
    target = plan.write(output) if _rank(plan, "root", root) == plan.rank else None
    plan.add(Request.gather(root), plan.read(own), target)


def scatter(plan: Plan, outputs: Tensors, inputs: Sequence[Tensors], root: int) -> None:
    own, is_root = only(outputs), _rank(plan, "root", root) == plan.rank
    source = plan.join(_alike(_one_list(plan, inputs), own)) if is_root else None
    plan.add(Request.scatter(root), source, plan.write(own))


def _tag(tag: int) -> int:
    if tag < 0:
        raise Refusal(f"tag {tag}: expected 0 or more")
    return tag


def send(plan: Plan, tensors: Tensors, to: int, tag: int) -> None:
    plan.add(Request.send(_rank(plan, "peer", to), _tag(tag)), plan.read(only(tensors)))


def recv(plan: Plan, tensors: Tensors, sender: int | None, tag: int) -> None:
    peer = None if sender is None else _rank(plan, "peer", sender)
    plan.add(Request.recv(peer, _tag(tag)), target=plan.write(only(tensors)))
