"""Rendering records for an 80-column terminal or a pipe."""
