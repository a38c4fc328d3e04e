import os

# The Triton language reads this when it is imported, and transformers may import it.
os.environ["TRITON_INTERPRET"] = "1"
