"""`dsbatch plan` and `dsbatch sweep`: predict or measure the speed and memory of candidate sizes."""
