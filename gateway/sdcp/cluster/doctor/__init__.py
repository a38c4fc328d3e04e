"""What `sdcp doctor` and `sdcp repo check` look at. A fault is a UserError, with its fix."""
