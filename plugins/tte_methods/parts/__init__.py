"""What several methods share, and the larger pieces of single ones."""
