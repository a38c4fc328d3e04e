"""The drafter role, which proposes tokens for a verifier to check. Start at `draft_loop`."""
