"""Passes of our own, the probe and the replay, after which everything is put back."""
