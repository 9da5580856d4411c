"""Trains the digits classifier with JAX. Each rank takes a share of every batch.

    tierce run --layout 2,2 -- python examples/digits_jax.py

It starts from the same weights as the Rust example, and after 30 steps compares its own with PyTorch's.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tierce.jax
from safetensors.numpy import load_file

DATA = Path(__file__).parent / "digits/data"
LAYERS = 4
BATCH = 240
TRAINING_ROWS = 1440
RATE = 0.1
MOMENTUM = 0.9
REFERENCE_STEPS = 30

Tree = dict[str, jax.Array]


def logits(weights: Tree, images: jax.Array) -> jax.Array:
    hidden = images
    for layer in range(LAYERS):
        if layer > 0:
            hidden = jnp.tanh(hidden)
        hidden = hidden @ weights[f"layers.{layer}.weight"].T + weights[f"layers.{layer}.bias"]
    return hidden


def share_of_loss(weights: Tree, images: jax.Array, labels: jax.Array) -> jax.Array:
    """The ranks' shares add up to the batch's mean, however its rows are divided."""
    scores = jax.nn.log_softmax(logits(weights, images))
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).sum() / BATCH


@functools.partial(jax.jit, static_argnums=0)
def train_step(
    ctx: tierce.Context, weights: Tree, velocities: Tree, images: jax.Array, labels: jax.Array
) -> tuple[Tree, Tree, jax.Array]:
    own = jax.value_and_grad(share_of_loss)(weights, images, labels)
    loss, gradients = tierce.jax.all_reduce(ctx, own)
    velocities = jax.tree.map(lambda old, new: MOMENTUM * old + new, velocities, gradients)
    weights = jax.tree.map(lambda weight, velocity: weight - RATE * velocity, weights, velocities)
    return weights, velocities, loss


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains the digits classifier with JAX.")
    parser.add_argument("--steps", type=int, default=REFERENCE_STEPS)
    steps = parser.parse_args().steps

    jax.config.update("jax_platforms", "cpu")
    ctx = tierce.Context.from_env()
    table = np.loadtxt(DATA / "digits.csv", delimiter=",", dtype=np.int32)
    images = jnp.asarray(table[:, :-1] / 16)
    labels = jnp.asarray(table[:, -1])
    initial = jax.tree.map(jnp.asarray, load_file(DATA / "init.safetensors"))
    weights = tierce.jax.broadcast(ctx, initial, root=0)
    velocities = jax.tree.map(jnp.zeros_like, weights)

    for step in range(steps):
        first = step * BATCH % TRAINING_ROWS
        rows = np.array_split(np.arange(first, first + BATCH), ctx.world_size)[ctx.rank]
        weights, velocities, loss = train_step(ctx, weights, velocities, images[rows], labels[rows])
        if ctx.rank == 0 and (step + 1) % 10 == 0:
            print(f"step {step + 1}/{steps}: loss {loss:.4f}")

    if ctx.rank == 0:
        guesses = logits(weights, images[TRAINING_ROWS:]).argmax(axis=1)
        print(f"test accuracy: {(guesses == labels[TRAINING_ROWS:]).mean():.1%}")
    if ctx.rank == 0 and steps == REFERENCE_STEPS:
        reference = load_file(DATA / "after-30-steps.safetensors")
        gap = max(abs(weights[name] - reference[name]).max() for name in reference)
        print(f"largest difference from PyTorch's weights: {gap:.1e}")


if __name__ == "__main__":
    main()
