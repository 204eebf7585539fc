"""A run's folder: planning it, keeping it, and resuming it."""
