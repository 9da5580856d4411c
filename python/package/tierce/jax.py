"""Collectives over a tree of JAX arrays on CPUs, inside `jit` or outside it.

    gradients = tierce.jax.all_reduce(ctx, gradients, "avg")

Each returns a new tree. Leaves of one type travel as one buffer. The calls keep the order in which
the program makes them, but cannot be differentiated or put under `vmap`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from numpy.typing import NDArray

from ._arrays import ops
from ._arrays.context import Context
from ._arrays.errors import InvalidInput
from ._arrays.ops import ReduceOp, Wire
from ._native import Op

_Tree = TypeVar("_Tree")
# It describes a call on an input and an output.
_Call = Callable[[NDArray[Any], NDArray[Any]], Op]


def all_reduce(
    ctx: Context, tree: _Tree, op: ReduceOp = "sum", *, wire: Wire | None = None
) -> _Tree:
    """Returns the reduction of each leaf over all ranks."""
    return _over_tree(ctx, functools.partial(ops.all_reduce_into, ctx, op=op, wire=wire), tree)


def all_gather(ctx: Context, tree: _Tree) -> _Tree:
    """Returns every rank's leaves, stacked in rank order along a new first axis."""
    return _over_tree(ctx, functools.partial(ops.all_gather, ctx), tree, new_axes=(ctx.world_size,))


def broadcast(ctx: Context, tree: _Tree, root: int) -> _Tree:
    """Returns the tree of rank `root`. The others' give only the shapes and types."""

    def call(input: NDArray[Any], output: NDArray[Any]) -> Op:
        if ctx.rank == root:
            output[:] = input
        return ops.broadcast(ctx, output, root)

    return _over_tree(ctx, call, tree)


def _over_tree(ctx: Context, call: _Call, tree: _Tree, new_axes: tuple[int, ...] = ()) -> _Tree:
    ctx._follow(_await_effects)
    leaves, structure = jax.tree.flatten(tree)
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    results = {}
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        places = [place for place, leaf in enumerate(leaves) if leaf.dtype == dtype]
        flat = jnp.concatenate([leaves[place].ravel() for place in places])
        ends = np.cumsum([leaves[place].size for place in places])
        parts = jnp.split(_on_host(ctx, call, flat, new_axes), ends[:-1], axis=-1)
        for place, part in zip(places, parts, strict=True):
            results[place] = part.reshape(new_axes + leaves[place].shape)
    rebuilt: _Tree = jax.tree.unflatten(structure, [results[place] for place in range(len(leaves))])
    return rebuilt


def _on_host(ctx: Context, call: _Call, flat: jax.Array, new_axes: tuple[int, ...]) -> jax.Array:
    # A trial on empty arrays finds bad arguments now, and not only when compiled code runs.
    try:
        call(np.empty(0, flat.dtype), np.empty(0, flat.dtype))
    except (TypeError, ValueError) as problem:
        raise InvalidInput(f"the call is refused: {problem}") from None
    shape = new_axes + flat.shape

    # Outside `jit`, a direct call spares compiling, and lets an error keep its class.
    if not isinstance(flat, jax.core.Tracer):
        output = np.empty(shape, flat.dtype)
        ctx._catch_up().run_op(call(np.asarray(flat), output))
        return jnp.asarray(output)

    def run(_: object, outputs: Any, input: Any, turn: object) -> None:
        ctx._native.run_op(call(np.asarray(input), np.asarray(outputs[0])))
        np.asarray(outputs[1]).fill(0)

    # An `io_callback` keeps the program's order, but copies its arrays, and on one core that deadlocks. So
    # the data go through a `buffer_callback`, which is tied between two of those by a scalar each.
    scalar = jax.ShapeDtypeStruct((), np.int32)
    turn = io_callback(lambda: np.int32(0), scalar, ordered=True)
    types = (jax.ShapeDtypeStruct(shape, flat.dtype), scalar)
    results: tuple[jax.Array, jax.Array] = buffer_callback(run, types, has_side_effect=True)(
        flat, turn
    )
    io_callback(lambda _: None, None, results[1], ordered=True)
    return results[0]


def _await_effects() -> None:
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        # The failed function's results raise this too, and a context that has failed stays so. JAX would
        # also fail every later function with it, on any context, and has no public way to forget it.
        from jax._src.dispatch import runtime_tokens

        runtime_tokens.clear()
