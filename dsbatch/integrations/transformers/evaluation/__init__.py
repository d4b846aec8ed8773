"""A Trainer's evaluation and prediction under the memory budget.

Only the calls of the model are split, and their results are joined again. So the Trainer's code and the
user's run once for each batch, on what the whole batch would have given, and none of it is ever replayed.
"""
