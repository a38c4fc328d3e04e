"""The messages of the resources that we add to the spec's. None of them is stored."""
