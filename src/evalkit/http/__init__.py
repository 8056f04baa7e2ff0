"""The HTTP client: transport, retries, rate limits and credentials."""
