"""The store and the JSON report, with their codec and migrations."""
