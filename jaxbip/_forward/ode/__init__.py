"""Initial value problems, solved adaptively or on a fixed grid.

Read from the top:

    model          `ODE`, which holds a system, its times and the settings of its solver
    integrated     those settings, and what a model does when a solve fails
    system         the user's functions, acting on flat real states
    times          where a solution must stop, and fixed grids
    dynamics       a system at one u, with the modes of its switches and the sides of its events
    adaptive       the exact solution, by error control over the embedded pairs in `pairs`
    fixed_step     solutions on a grid, by the one-step methods in `methods`
    frozen_grid    one grid for many values of u, on which `adjoint` gives gradients in batches
    crossings      how both solvers locate a switch or an event, and differentiate through it

Other modules serve those. `switches` finds the switches in a traced field, and `singularities`
guards its powers and quotients. `routines`, `rewriting` and `fusion` make a step fast in an inner
loop. `newton` solves the stages of implicit methods, and `sparse_lu` those of `rosenbrock`.
"""
