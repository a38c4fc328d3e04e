"""The fields, errors and replies that OpenAI's APIs have in common."""
