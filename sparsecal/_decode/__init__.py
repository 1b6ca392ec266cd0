"""Fast decoding: products that never read the weights of masked inputs."""

from sparsecal._released import __getattr__  # noqa: F401
