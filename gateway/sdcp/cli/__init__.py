"""The `sdcp` command, and the options and output that its commands share."""
