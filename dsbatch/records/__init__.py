"""What dsbatch stores on disk. Free of torch."""
