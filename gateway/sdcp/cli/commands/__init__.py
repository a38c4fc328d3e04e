"""Each module is one command of `sdcp`."""
