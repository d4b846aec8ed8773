"""Starting ranks on this machine, and making sure that they end."""
