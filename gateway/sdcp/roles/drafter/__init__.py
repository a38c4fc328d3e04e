"""The drafter: proposes tokens, and is trusted with nothing."""
