"""The bootstrap particle filter. `law.py` is its kernel, and `problem.py` what users call."""
