import os
import sys
from pathlib import Path

# The Triton language reads this when it is imported, and transformers may import it.
os.environ["TRITON_INTERPRET"] = "1"
# `make test` puts the programs that this machine lacks beside Python.
os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
