"""Reading text through its formatting, for the text checks."""
