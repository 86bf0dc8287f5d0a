"""Several experiments as one problem.

`combine.py` merges the priors (`priors.py`) and sorts the parts by form (`forms.py`, with
`programs.py` for users' functions). The parts of one form become a `Stack` (`stack.py`), whose
arrays have a row for each (`rows.py`). `likelihood.py` adds up the stacks, `model.py` lets searches
and samplers reach their solvers, and `law.py` draws their noise.
"""
