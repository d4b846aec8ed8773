"""Models as lists of pipeline layers, and their weights back under the unsplit model's names."""
