"""Predict a job's step time and memory at any sizes and cuts, from its profile."""
