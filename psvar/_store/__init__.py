"""The arrays behind the variables, and the arithmetic on them."""
