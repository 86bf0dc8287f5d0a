"""Gaussian-process emulators.

emulate          the entry point
design           where to run the simulator
budget           making those runs, and keeping them in a checkpoint
runs             the runs that it made
fit              from runs to a Gaussian process, by its marginal likelihood
process          that process: its mean, its variance and its draws
law              the likelihoods that it gives
emulator         the result, with its checks
saved            the result's file format

For tens of unknowns, and for `ensemble_kalman`:

ensemble_design  where to run the simulator: Kalman rounds, then draws of a surrogate
kalman           those first rounds
reduction        from runs to a reduced process, by its leave-one-out errors
reduced          that process: a linear trend, and a function of the directions that matter
surrogate        the posterior that it gives, on the host
survival         where the simulator fails
moves            the chains that sample a surrogate
"""
