"""The monitor inside `pretrain`, the trainer of Megatron-LM and of Megatron-DeepSpeed.

The monitor's sizes hold only while a step's passes run. So the trainer's sampler, sample counts, learning
rate, evaluation and checkpoints see the sizes of its flags.
"""
