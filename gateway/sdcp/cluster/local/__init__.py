"""The supervisor behind `sdcp up`, which runs a whole cluster on one machine."""
