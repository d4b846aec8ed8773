"""`dsbatch verify`: compare a launched job with the same model in plain PyTorch."""
