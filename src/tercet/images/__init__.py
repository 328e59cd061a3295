"""Image files, and the model's own processor for them."""
