"""Mode search, MAP estimates and the Laplace approximation."""
