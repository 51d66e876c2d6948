"""Requests to learn, the process that carries one out, and its progress."""
