"""Cases that are derived from a passing transcript, and whose side effects are known."""
