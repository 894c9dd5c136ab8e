"""One adapter for each library whose arrays callers may hand over.

Defining a subclass of `ArrayAdapter` registers it. An adapter imports its library only when it is made.
"""

from precadvisor.arrays import cupy, jax, labelled, sparse, torch

__all__ = ["cupy", "jax", "labelled", "sparse", "torch"]
