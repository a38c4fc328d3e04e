"""The runtime of every gateway process: I/O interfaces, tasks, tuning, metrics and traces."""
