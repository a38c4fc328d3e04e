"""Divides the host's free memory among the KV pools of a local cluster."""

from collections.abc import Mapping, Sequence

from sdcp.cluster.models.servers import ModelServer
from sdcp.errors import UserError
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.checkpoints.pool_size import POOLS_SHARE, usual_pool_mb
from sdcp_models.hardware import free_bytes

_TRITON_MB = 600
_GATEWAY_MB = 150


class HostMemory:
    def __init__(self, latest_mb: Mapping[str, int] | None = None) -> None:
        self.latest_mb = dict(latest_mb or {})
        """The largest pool that each model had when it last ran, in this run or an earlier one."""
        self._pools_mb: dict[str, int] = {}

    def size_pools(
        self, new: Sequence[ModelServer], gateways: int, everyone: Sequence[ModelServer] = ()
    ) -> None:
        """Settle the size of each new server's pool, or raise if the servers cannot start.

        `everyone` also has the servers that are running already.
        """
        on_host = [server for server in new if server.in_host_memory]
        free_mb = free_bytes() >> 20
        fixed_mb = len(new) * _TRITON_MB + gateways * _GATEWAY_MB
        fixed_mb += sum(server.checkpoint.weight_bytes() >> 20 for server in on_host)
        # The part of a running pool that has not been touched yet still looks free.
        running = [server for server in everyone if server.in_host_memory and server not in new]
        promised_mb = sum(self.pool_mb(own) - self._resident_mb(own) for own in running)
        promised_mb += sum(server.chosen_kv_mb or 0 for server in on_host)
        spare_mb = free_mb - fixed_mb - promised_mb
        room_mb = POOLS_SHARE * spare_mb

        self._pools_mb |= {server.gateway: server.kv_mb for server in new}
        unsized = [server for server in on_host if not server.chosen_kv_mb]
        if unsized and (wanted_mb := sum(map(self.pool_mb, unsized))) > room_mb:
            for server in unsized:
                least_mb = usual_pool_mb(server.kind == "draft") // 4
                share_mb = int(self.pool_mb(server) * room_mb / wanted_mb)
                self._pools_mb[server.gateway] = max(least_mb, share_mb)
            # An unfinished answer may need all the context that it began with, so a model keeps
            # its pool for as long as that fits at all.
            kept = {own.gateway: max(self.pool_mb(own), self._floor_mb(own)) for own in unsized}
            if sum(kept.values()) <= spare_mb:
                self._pools_mb |= kept

        if (needed_mb := fixed_mb + sum(map(self._resident_mb, on_host))) > free_mb:
            raise UserError(
                f"The new processes need about {_gb(needed_mb)} of memory, and {_gb(free_mb)} is "
                "free. Start fewer instances, or pass a smaller --target."
            )
        by_size = sorted([*running, *on_host], key=self.pool_mb)
        self.latest_mb |= {_model_of(server): self.pool_mb(server) for server in by_size}

    def pool_mb(self, server: ModelServer) -> int:
        return self._pools_mb[server.gateway]

    def _floor_mb(self, server: ModelServer) -> int:
        return min(self.latest_mb.get(_model_of(server), 0), server.kv_mb)

    def _resident_mb(self, server: ModelServer) -> int:
        """Return the MB of a KV pool that are resident at start-up: 1/4 on the native engine."""
        return self.pool_mb(server) // (4 if server.engine == EngineName.NATIVE else 1)


def _model_of(server: ModelServer) -> str:
    """Return a key that is equal for servers whose KV takes the same memory per token."""
    return f"{server.kind} {server.engine} {server.precision} {server.checkpoint.folder.resolve()}"


def _gb(size_mb: int) -> str:
    return f"{size_mb * 2**20 / 1e9:.1f} GB"
