"""The judge's prompt, and the validation of its answer."""
