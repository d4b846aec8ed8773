"""The speed-ups for a model of transformers. Each works from outside the model, for the length of a step."""
