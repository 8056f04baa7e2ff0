"""Environments: tools that evalkit observes, and the state that they change."""
