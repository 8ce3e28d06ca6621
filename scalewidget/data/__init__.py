"""Plain records that every other part reads. Private; imports neither torch nor widgets."""
