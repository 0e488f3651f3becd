"""Checkpoint formats, read planning and state trees. The public names are in `tensorquay`."""
