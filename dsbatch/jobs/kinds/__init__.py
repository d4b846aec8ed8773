"""Recognise a job file, and check and resize the jobs of tools that have batch keys of their own."""
