"""Trees, arrays and pickles as users give them, on their way to flat arrays and back."""
