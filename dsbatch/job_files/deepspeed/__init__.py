"""The schema of a DeepSpeed config, and the rules that DeepSpeed applies to it."""
