"""Read and edit JSON, Hjson and YAML, keeping the position of each value."""
