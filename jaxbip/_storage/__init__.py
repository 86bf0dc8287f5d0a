"""Versioned files of arrays, written atomically: checkpoints and saved results."""
