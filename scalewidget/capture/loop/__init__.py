"""Follows the training loop: `session` turns torch's calls into events for one `machine`."""
