"""Read and write tensor checkpoints on any storage."""

__version__ = "0.1.0"
