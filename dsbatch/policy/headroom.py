"""The headroom that a size needs, as a fraction of the memory that varies with the size.

Switching to a size needs more than staying at it, so that no strategy oscillates near the budget.
"""

HEADROOM_TO_SWITCH = 0.20
HEADROOM_TO_STAY = 0.08
