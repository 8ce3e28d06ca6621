"""One file for each rule, with its thresholds at the top. `registry.py` lists them."""
