"""Searching for sizes by running a user's own command."""
