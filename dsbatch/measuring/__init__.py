"""Measuring a job by launching it."""
