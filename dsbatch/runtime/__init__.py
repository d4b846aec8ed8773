"""The entry point of each launched rank."""
