"""Ways to make a random problem from an exact one."""
