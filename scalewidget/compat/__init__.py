"""The APIs of other tools, as thin layers over this one."""
