class Violation(AssertionError):
    """psvar has broken one of its promises."""
