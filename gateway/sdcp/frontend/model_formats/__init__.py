"""The markup in which each family of models writes reasoning and tool calls."""
