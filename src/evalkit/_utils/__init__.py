"""Utilities that know nothing of cases, agents or trials."""
