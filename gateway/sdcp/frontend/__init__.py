"""The front end, which serves the public HTTP APIs and reads answers from the cluster."""
