"""A model's tokenizer and chat template, which turn a request into prompt tokens."""
