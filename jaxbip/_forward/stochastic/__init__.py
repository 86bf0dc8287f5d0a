"""Random dynamics that are observed at some times: Markov models and SDEs."""
