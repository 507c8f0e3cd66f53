"""Tables, as users hold them."""
