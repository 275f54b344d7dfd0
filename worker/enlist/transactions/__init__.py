"""A job's transactions. Its work commits here and nowhere else."""
