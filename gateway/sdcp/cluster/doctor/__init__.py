"""The checks of `sdcp doctor` and `sdcp repo check`. A fault is a UserError that gives its fix."""
