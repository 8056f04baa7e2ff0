"""The page that shows runs in a browser, and the server behind `evalkit view`."""
