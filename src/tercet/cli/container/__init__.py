"""What runs in a container: its preparation, the keeper of its service, and the progress of the whole run."""
