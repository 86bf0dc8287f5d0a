"""Gaussian-process emulators: the process, its designs, and the posteriors that it gives."""
