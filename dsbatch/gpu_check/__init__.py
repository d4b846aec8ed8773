"""`dsbatch gpu-check`: the checks that need a GPU, in a form that a user can paste into a bug report."""
