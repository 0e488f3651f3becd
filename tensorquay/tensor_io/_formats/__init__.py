"""The stored formats. Each parses into a `CheckpointIndex`, and some write a `WriteJob`."""
