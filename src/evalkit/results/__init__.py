"""Trials, runs and exit statuses."""
