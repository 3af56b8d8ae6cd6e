"""A run: its wiring, its folder, its checkpoints and its metrics."""
