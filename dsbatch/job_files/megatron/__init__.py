"""Reading, checking and editing Megatron's launch scripts."""
