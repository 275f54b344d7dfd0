"""A seeded workload under random faults, and an audit of what it left."""
