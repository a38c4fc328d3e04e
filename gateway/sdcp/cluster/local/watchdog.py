"""Decides that a local Triton server has hung, and must be restarted.

A restart loses the model's KV and takes as long as loading it, so it needs strong evidence. The
watchdog does nothing while the model loads, or while the server's gateway says that the model
works. Otherwise it asks the model for `info` itself, because the fault may be the gateway's.

That request waits behind any pass that is running, so silence alone does not show a hang. A model
that is silent and uses no CPU time for `timing.stall_s` is paused or deadlocked. One that is
silent but busy may be in a long pass, and gets `timing.model_timeout_s`, by which time its gateway
has given up on that pass.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from sdcp.adapters.triton import TritonModel
from sdcp.cluster.admin.client import model_is_up
from sdcp.cluster.local import triton_server
from sdcp.cluster.settings.config import Triton
from sdcp.runtime.ports import NoAnswer
from sdcp.runtime.tuning import Timing
from sdcp_models.interface.messages import InfoRequest

# An idle Python process of Triton's still wakes for its heartbeat, which takes less than this.
_IDLE_SHARE_OF_A_CORE = 0.01


@dataclass(frozen=True)
class Watchdog:
    triton: Triton
    model: str
    gateway_metrics: str
    timing: Timing

    async def wait_for_hang(self, server_pid: int) -> str:
        """Return once the server has hung, with the reason for the log."""
        while True:
            await asyncio.sleep(self.timing.check_s)
            with suppress(OSError):  # Our own certificate may be unreadable, which shows nothing.
                if reason := await self._find_hang(server_pid):
                    return reason

    async def _find_hang(self, server_pid: int) -> str | None:
        # Tries are counted in place of elapsed time, in case it is the supervisor that stalls.
        try_s, silent_s, idle_s = self.timing.call_timeout_s, 0.0, 0.0
        while not await self._gateway_has_model() and triton_server.has_loaded(server_pid):
            cpu_before_s = triton_server.model_cpu_s(server_pid)
            if await self._model_answers():
                return None
            cpu_s = triton_server.model_cpu_s(server_pid) - cpu_before_s
            silent_s += try_s
            idle_s = idle_s + try_s if cpu_s < _IDLE_SHARE_OF_A_CORE * try_s else 0
            if idle_s >= self.timing.stall_s:
                return f"hung: its model gave no answer and used no CPU time for {idle_s:g} s"
            if silent_s >= self.timing.model_timeout_s:
                return f"hung: its model was busy but gave no answer for {silent_s:g} s"
        return None

    async def _gateway_has_model(self) -> bool:
        """Ask the gateway whether its model works, by readiness first, as metrics cost more."""
        url = f"http://{self.gateway_metrics}/ready"
        timeout = aiohttp.ClientTimeout(self.timing.call_timeout_s)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with aiohttp.request("GET", url, timeout=timeout) as response:
                if response.ok:
                    return True
        return bool(await model_is_up(self.gateway_metrics, self.timing.call_timeout_s))

    async def _model_answers(self) -> bool:
        """Ask the model for `info`. A failure takes `call_timeout_s`, even if refused at once."""
        try_s = self.timing.call_timeout_s
        model = TritonModel(self.triton.address, self.model, self.triton.tls, try_s)
        ends_at = time.monotonic() + try_s
        try:
            await model.run([InfoRequest()])
        except NoAnswer:
            await asyncio.sleep(ends_at - time.monotonic())
            return False
        finally:
            await model.close()
        return True
