"""A model's files: downloads, digests, and which engine suits them. Nothing here imports torch."""
