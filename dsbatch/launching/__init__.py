"""Launching ranks on this machine, and making sure that no process is left behind."""
