"""Turning a model's forward pass into pipeline layers."""
