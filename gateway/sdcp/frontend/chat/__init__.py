"""Conversations: how messages and tools become a prompt, and how a reply's parts are told apart."""
