"""`dsbatch diagnose`: find the bottleneck that costs the largest part of a step."""
