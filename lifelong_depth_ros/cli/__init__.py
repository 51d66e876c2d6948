"""The lifelong-depth command."""
