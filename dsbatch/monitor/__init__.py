"""Carries out the policy around each optimizer step. Free of DeepSpeed."""
