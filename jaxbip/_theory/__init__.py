"""The error theory as estimates: norms, bounds, and checks of their hypotheses."""
