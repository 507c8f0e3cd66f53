"""What runs inside the jobs: a `measure_` module for each kind of case, and the peers."""
