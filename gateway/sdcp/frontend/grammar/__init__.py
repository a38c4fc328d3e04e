"""The grammars that enforce structured output and tool calls."""
