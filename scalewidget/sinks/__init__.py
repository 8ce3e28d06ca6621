"""Sinks that send a run to other tools, one file each. `data/sink.py` defines what a sink is."""
