"""The memory of a Megatron job, estimated from its flags, and the layouts that it can run at."""
