"""Files and Hub datasets as typed rows."""
