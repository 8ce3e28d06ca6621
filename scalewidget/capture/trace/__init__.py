"""Records a captured step: every op, its gradient, and the autograd graph."""
