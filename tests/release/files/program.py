"""The command of the stored tuning study. Its speed is highest at micro-batch 8."""

import sys

print(f"speed: {100 - abs(int(sys.argv[1]) - 8)}")
