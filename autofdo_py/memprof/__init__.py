"""Memory profiles: allocation contexts, their statistics, and whether they are cold."""
