"""The choice of what a drafter's or a verifier's model runs next. Start at `scheduler`."""
