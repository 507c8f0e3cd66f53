"""Shows where a job's time goes. It watches a rank's operations, and takes no part in them."""
