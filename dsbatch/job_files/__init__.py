"""Reading, checking and editing DeepSpeed configs, with no need for torch or DeepSpeed."""
