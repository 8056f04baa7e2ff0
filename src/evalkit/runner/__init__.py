"""The runner and the store."""
