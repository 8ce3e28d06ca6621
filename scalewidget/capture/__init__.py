"""Watches torch: ops, module paths, gradients and optimizer steps. Private."""
