"""The sources of drafts. Start at `source`."""
