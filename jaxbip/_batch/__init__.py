"""Run a pure function over many keys and points: chunks, cores, progress."""
