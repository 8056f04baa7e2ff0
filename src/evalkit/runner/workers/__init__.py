"""Executing episodes in other processes. Grading and storage stay in the runner's process."""
