"""One ODE over many subjects, and the sampler that makes use of their independence.

The white coordinates w divide into the shared ones, g, and the subjects' effects, x.
Read from the top:

    population  `Population`, whose subjects are lanes of the adaptive solver
    records     a long-format table, checked and sorted by subject
    subject     the user's functions for one subject
    grid        the subjects side by side, each on its own frozen grid
    sampler     Hamiltonian Monte Carlo on all the unknowns at once
    lanes       its target, its coordinates and its compiled transitions
    edges       the farthest draws of each subject, at which a solver is checked
    joint       a plain or a hierarchical problem as one density, with a solver that can be changed
    transport   coordinates in which each subject's effects are nearly standard normal
    linearise   the Gauss-Newton model of each subject, which gives a transport
    fit         the search for the modes at which the subjects are linearised
    solvers     the cheapest solver that is accurate at given points
"""
