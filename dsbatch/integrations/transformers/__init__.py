"""The monitor in Hugging Face's Trainer."""
