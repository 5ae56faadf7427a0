"""Images, labels and the order in which they arrive."""
