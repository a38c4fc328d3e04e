"""The `sdcp` command: one file a subcommand, and all the wiring."""
