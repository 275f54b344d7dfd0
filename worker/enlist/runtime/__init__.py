"""The worker. `job_path.py` is one job's path, from its delivery to its acknowledgement."""
