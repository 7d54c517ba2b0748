"""Prove that this machine trains correctly, and measure its cards. Only `child` imports torch."""
