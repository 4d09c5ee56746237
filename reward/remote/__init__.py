"""The HTTP client for reward servers."""
