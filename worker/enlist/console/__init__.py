"""The web console: pages rendered on the server, over the same actions as the commands."""
