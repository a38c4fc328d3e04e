"""The target and draft models of a cluster: their files, devices and Triton repositories."""
