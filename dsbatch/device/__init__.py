"""Memory meters, timers and collectives, and what a rank knows of its machine. Free of DeepSpeed."""
