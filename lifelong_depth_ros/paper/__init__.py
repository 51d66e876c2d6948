"""Lifelong-MonoDepth as published: its network, strategies, checkpoints and studies."""
