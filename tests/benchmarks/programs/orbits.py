"""Softened gravity between many bodies, compiled by JAX in FP64."""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)


@jax.jit
def acceleration(position):
    squares = (position**2).sum(1)
    pull = (squares[:, None] + squares - 2 * position @ position.T + 1) ** -1.5
    return (pull @ position - pull.sum(1)[:, None] * position) / len(position)


position = jnp.asarray(np.random.default_rng(0).standard_normal((2500, 3)))
velocity = jnp.zeros_like(position)
for _ in range(100):
    velocity += 0.01 * acceleration(position)
    position += 0.01 * velocity
print(position.std(), velocity.std())
