"""The job that dsbatch trains itself: its model, data, checkpoints and training loop."""
