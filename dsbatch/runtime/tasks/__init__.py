"""What the ranks do for each command, in a module named after it."""
