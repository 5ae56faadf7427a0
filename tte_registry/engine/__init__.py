"""The adaptation step and what it runs on. Plugins use the public names, never this package."""
