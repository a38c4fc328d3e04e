"""The commands of `sdcp`, each in a module of its name."""
