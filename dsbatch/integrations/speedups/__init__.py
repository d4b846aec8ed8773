"""The speed-ups. Each works from outside an unmodified model, for the length of a step."""
