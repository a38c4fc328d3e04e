"""The module that Envoy imports. It loads the application and keeps the certificates current."""

import gc
import json
import os
import pkgutil
import threading

from sdcp.adapters.server.envoy import ENTRY_VARIABLE
from sdcp.adapters.server.envoy_secrets import Secrets

_entry = json.loads(os.environ[ENTRY_VARIABLE])
gc.disable()  # Imports are most of a gateway's start, and make no garbage worth collecting.
application = pkgutil.resolve_name(_entry["app"])
gc.freeze()
gc.enable()
threading.Thread(
    target=Secrets.model_validate_json(_entry["secrets"]).keep_current, daemon=True
).start()
