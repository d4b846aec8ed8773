"""The programs that take Megatron's flags, but have their own defaults and rules. One module for each."""
