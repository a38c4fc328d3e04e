"""The sources of drafts, and the choice between them. Start at `source`."""
