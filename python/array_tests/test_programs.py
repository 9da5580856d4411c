"""Whole programs under the launcher: JAX, the examples, growth, and ranks in several languages."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import DEADLINE

ROOT = Path(__file__).parents[2]


def launch(flags, *program):
    command = ["tierce", "run", *flags.split(), "--", *program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_these_tests_run_without_pytorch():
    assert importlib.util.find_spec("torch") is None


def test_the_numpy_example():
    printed = launch("--layout 2,1", sys.executable, ROOT / "examples/average.py")
    assert printed.count("the mean over 3 ranks is 1.0") == 3


def test_jax_trains_digits_to_pytorchs_weights():
    printed = launch("--layout 2,1", sys.executable, ROOT / "examples/digits_jax.py")
    assert float(re.search(r"PyTorch's weights: (\S+)", printed)[1]) < 1e-4


JAX = """
import os
# Launchers often bind a rank to one core, which leaves XLA one thread.
if os.environ["RANK"] == "0":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jax.numpy as jnp, numpy as np, pytest, tierce, tierce.jax as tj
ctx = tierce.Context.from_env()

def tree(rank):
    weight = jnp.arange(6.0).reshape(2, 3) * (rank + 1)
    return {"w": weight, "rest": [jnp.int32(rank), None, weight.T.astype(jnp.bfloat16), jnp.zeros(0), 0.5 + rank]}

def check(found, combine):
    expected = jax.tree.map(lambda *leaves: combine(jnp.array(leaves)), tree(0), tree(1))
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), found, expected)

for wrap in jax.jit, lambda function: function:
    check(wrap(lambda own: tj.all_reduce(ctx, own))(tree(ctx.rank)), lambda all: all.sum(0))
    check(wrap(lambda own: tj.all_reduce(ctx, own, "max"))(tree(ctx.rank)), lambda all: all.max(0))
    check(wrap(lambda own: tj.all_gather(ctx, own))(tree(ctx.rank)), lambda all: all)
    check(wrap(lambda own: tj.broadcast(ctx, own, 1))(tree(ctx.rank)), lambda all: all[1])
assert tj.all_reduce(ctx, {}) == {}

# Calls keep their order in a loop, when their results are unused, and beside direct calls.
@jax.jit
def doubled(matrix):
    tj.all_gather(ctx, (matrix @ matrix)[0, : 2])
    return jax.lax.fori_loop(0, 3, lambda _, matrix: tj.all_reduce(ctx, matrix), matrix)

# An input that is still being computed makes JAX return before the function has run.
slowly = jax.jit(lambda matrix: matrix + 0 * jnp.linalg.matrix_power(matrix / 1000, 64))
for _ in range(10):
    result = doubled(slowly(jnp.full((300, 300), ctx.rank + 1.0)))
    if ctx.rank == 1:
        result.block_until_ready()
    ctx.barrier()
assert (result == 12).all()

ctx.broadcast(jnp.ones(3) if ctx.rank == 0 else (received := np.zeros(3, np.float32)), 0)
assert ctx.rank == 0 or received.tolist() == [1, 1, 1]
with pytest.raises(tierce.InvalidInput, match="read-only"):
    ctx.all_reduce(jnp.ones(3))
with pytest.raises(tierce.InvalidInput, match="read-only"):
    ctx.all_reduce(jnp.ones(3, jnp.bfloat16))

with pytest.raises(tierce.InvalidInput, match="its op is 'mean'"):
    jax.jit(lambda own: tj.all_reduce(ctx, own, "mean"))(1.0)

# XLA's threads flush subnormals, but all ranks must get the same bits.
tiny = np.full(4, 3, np.int32).view(np.float32)
reduce = lambda own: tj.all_reduce(ctx, own)
assert np.asarray((jax.jit(reduce) if ctx.rank else reduce)(tiny)).view(np.int32).tolist() == [6] * 4

# An error inside jit has its text, and the context keeps the rest.
with pytest.raises(Exception, match="all_reduce"):
    jax.jit(lambda own: tj.all_reduce(ctx, own))(slowly(jnp.ones((300 + ctx.rank,) * 2))).block_until_ready()
with pytest.raises(tierce.Error) as failure:
    ctx.check()
assert failure.value.kind == "Mismatch"
ctx = ctx.shrink()
assert jax.jit(lambda own: tj.all_reduce(ctx, own))(ctx.rank + 1) == 3
print("all hold")
"""


def test_jax_calls_inside_and_outside_jit():
    assert launch("--layout 1,1", sys.executable, "-c", JAX).count("all hold") == 2


GROWING = """
import os, numpy as np, tierce
ctx = tierce.Context.from_env()
if "TIERCE_JOIN" not in os.environ:
    if ctx.rank == 0:
        os._exit(1)
    try:
        ctx.barrier()
    except tierce.Error:
        alone = ctx.shrink()
    while (ctx := alone.grow()) is None:
        pass
ctx.all_gather(np.array(["TIERCE_JOIN" in os.environ]), newcomers := np.zeros(2, bool))
print(newcomers.tolist())
"""


def test_a_restarted_rank_joins_last():
    printed = launch("--layout 1,1 --elastic --max-restarts 1", sys.executable, "-c", GROWING)
    assert printed.count("[False, True]") == 2


@pytest.mark.parametrize("ending", ["", "raise SystemExit"])
def test_a_program_that_ends_finishes_its_started_calls(ending):
    program = f"""
import time, numpy as np, tierce
ctx = tierce.Context.from_env()
data = np.full(1 << 20, ctx.rank + 1)
if ctx.rank == 0:
    ctx.start_all_reduce(data)
    {ending}
else:
    time.sleep(0.3)
    ctx.all_reduce(data)
    print("the least sum is", data.min())
"""
    assert "the least sum is 3" in launch("--layout 1,1", sys.executable, "-c", program)


def test_the_types_catch_a_wrong_call(tmp_path):
    (tmp_path / "user.py").write_text("""import tierce
ctx = tierce.Context.from_env()
sender: int = ctx.recv(bytearray(1), None) + ctx.rank
ctx.start_all_reduce(bytearray(1), op="max").wait()
ctx.all_reduce(bytearray(1), op="mean")
ctx.start_broadcast(bytearray(1))
""")
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert re.findall(r"^(\S+): error", done.stdout, re.MULTILINE) == ["user.py:5", "user.py:6"]
