"""The counts and divisibility that DeepSpeed asserts at start-up or in the first steps, by feature."""
