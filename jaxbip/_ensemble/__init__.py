"""Ensemble Kalman inversion and sampling. The rounds that emulators share are in their folder.

kalman      the entry point
inversion   the rounds that close in on the MAP estimate
results     what is returned, and its file format
"""
