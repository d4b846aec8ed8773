"""What a bash script would pass to its commands, worked out without running any."""
