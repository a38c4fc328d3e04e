"""Which target and draft models a cluster runs, where they run, and their Triton repositories."""
