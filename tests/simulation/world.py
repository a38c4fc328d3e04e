"""A cluster of the production roles, on the virtual loop."""

import logging
from random import Random

from sdcp.protocol.wire.identifiers import Peer, Role
from sdcp.roles.cache.service import Cache
from sdcp.roles.commit_log import CommitLogs
from sdcp.roles.drafter.service import Drafter
from sdcp.roles.drafter.sources.lookup import LookupModel
from sdcp.roles.router.service import Router
from sdcp.roles.verifier.service import Verifier
from sdcp.rpc.peers import Routers
from sdcp.runtime.node import Node
from sdcp.runtime.tuning import Limits, Timing
from tests.simulation.fakes.bucket import SimulatedBucket
from tests.simulation.fakes.loop import CURRENT, Process, VirtualLoop
from tests.simulation.fakes.models import OTHER_TARGET, TWIN, SimulatedModel, ToyServer
from tests.simulation.fakes.network import RESET, Network
from tests.simulation.fakes.store import Database, SimulatedStore
from tests.simulation.referee import Referee, Violation

TIMING = Timing(
    status_ttl_s=2,
    call_timeout_s=0.4,
    model_timeout_s=2,
    output_wait_s=0.5,
    check_s=0.5,
    stall_s=1.5,
    drain_s=3,
    linger_s=2,
    lease_s=2,
    abandon_s=40,
    outage_s=40,
    retention_s=15,
    compact_s=2,
)
LIMITS = Limits(sessions=8, prefill_chunk=8, back_off=False)
STORE_BYTES = 16_000  # about 70 pages, which a run can exceed


class Machine:
    """A gateway's address and Triton server, which outlive its processes."""

    def __init__(self, role, number, server=None):
        self.role = role
        self.uri = f"https://{role}-{number}"
        self.server = server
        self.process = None
        self.gateway = None
        self.is_lost = False
        self.replies = {}  # of the requests in progress


class World:
    def __init__(self, seed, routers=1, verifiers=1, drafters=({"error": 0.2},), **settings):
        self.rng = Random(seed)
        self.timing = settings.get("timing", TIMING)
        self.limits = settings.get("limits", LIMITS)
        self.loop = loop = VirtualLoop()
        self.network = Network(loop, self.rng)
        self.referee = Referee()
        self.database = Database(self.referee.on_put)
        self.routers = [Machine(Role.ROUTER, n) for n in range(routers)]
        self.verifiers = [Machine(Role.VERIFIER, n, ToyServer(loop)) for n in range(verifiers)]
        others = [TWIN] * settings.get("twin_verifiers", 0)
        others += [OTHER_TARGET] * settings.get("other_verifiers", 0)
        self.verifiers += [
            Machine(Role.VERIFIER, n, ToyServer(loop, model=model))
            for n, model in enumerate(others, verifiers)
        ]
        self.referee.twins = {m.uri for m in self.verifiers if m.server._digest == TWIN}
        self.drafters = [
            Machine(Role.DRAFTER, n, ToyServer(loop, **toy)) for n, toy in enumerate(drafters)
        ]
        self.caches = [Machine(Role.CACHE, n) for n in range(settings.get("caches", 1))]
        for cache in self.caches:
            cache.bucket = SimulatedBucket(self.rng, STORE_BYTES)
            cache.answers = SimulatedBucket(self.rng)
        self.cache = self.caches[0]
        self.machines = [*self.routers, *self.verifiers, *self.drafters, *self.caches]
        self.by_uri = {machine.uri: machine for machine in self.machines}

    def run(self, main, verbose=False):
        logger, handler = logging.getLogger("sdcp"), _LogWatcher(self, verbose)
        logger.addHandler(handler)
        logger.propagate = False
        logger.setLevel(logging.DEBUG if verbose else logging.ERROR)
        for machine in self.machines:
            self.boot(machine)
        try:
            return self.loop.run(main)
        finally:
            logger.removeHandler(handler)
            logger.propagate = True
            logger.setLevel(logging.NOTSET)

    def node(self, uri, role):
        return Node(
            uri=uri,
            transport=SimulatedTransport(self, Peer(uri, role)),
            rng=Random(self.rng.getrandbits(64)),
            routers=[router.uri for router in self.rng.sample(self.routers, len(self.routers))],
            caches=[cache.uri for cache in self.caches],
            timing=self.timing,
            limits=self.limits,
        )

    def front_end(self, number=0):
        node = self.node(f"https://frontend-{number}", Role.FRONTEND)
        return node, Routers(node.transport, node.routers, self.timing.call_timeout_s)

    def boot(self, machine):
        if machine.is_lost or (machine.process and not machine.process.dead):
            return
        machine.process = Process(machine.uri)

        def start():
            machine.gateway = self._build(machine)
            machine.gateway.start()

        machine.gateway = None
        self.loop.call_soon(start, context=machine.process.context)

    def kill(self, machine, silently=False):
        """A process that dies resets its connections; a machine that dies does not."""
        machine.process.dead = True
        replies, machine.replies = machine.replies, {}
        for reply in () if silently else replies:
            reply(RESET)

    def drain(self, machine):
        process = machine.process
        process.terminating = True

        async def terminate():
            await machine.gateway.drain()
            self.kill(machine)

        return self.loop.create_task(terminate(), context=process.context.copy())

    def _build(self, machine):
        node, timing = self.node(machine.uri, machine.role), self.timing
        store = SimulatedStore(self.database, self.network, machine.uri, timing.call_timeout_s)
        logs = CommitLogs(store, "simulated")
        if machine.role == Role.ROUTER:
            return Router(node, logs)
        if machine.role == Role.CACHE:
            cache = Cache(node, machine.bucket, machine.answers)
            cache._store.budget_bytes = STORE_BYTES
            return cache
        if isinstance(machine.server, LookupModel):
            return Drafter(node, machine.server)
        pass_s = 0.08 if machine.role == Role.VERIFIER else 0.005
        model = SimulatedModel(
            machine.server, self.network, machine.uri, pass_s, timing.model_timeout_s
        )
        return (
            Verifier(node, model, logs) if machine.role == Role.VERIFIER else Drafter(node, model)
        )


class SimulatedTransport:
    def __init__(self, world, peer):
        self._world = world
        self._peer = peer

    async def send(self, base_uri, request, timeout_s):
        world = self._world
        machine = world.by_uri[base_uri]

        async def handle(reply):
            try:
                world.referee.on_request(request, machine.server)
                response = await machine.gateway.handle(self._peer, request)
                if machine.role == Role.VERIFIER:
                    world.referee.on_verifier_response(request, response)
            except Exception as error:
                world.loop.fail(error)
            else:
                machine.replies.pop(reply, None)
                reply(response)

        def serve(reply):
            if machine.process.dead or machine.gateway is None:
                reply(RESET)
            else:
                machine.replies[reply] = None
                world.loop.create_task(handle(reply), context=machine.process.context.copy())

        return await world.network.call(self._peer.uri, base_uri, serve, timeout_s)


class _LogWatcher(logging.Handler):
    """No fault excuses an exception that a role did not expect."""

    def __init__(self, world, verbose):
        super().__init__()
        self._loop = world.loop
        self._verbose = verbose

    def emit(self, record):
        if self._verbose:
            process = CURRENT.get()
            print(
                f"{self._loop.time():7.3f} {process.name if process else ''} {record.getMessage()}"
            )
        if record.levelno >= logging.ERROR:
            self._loop.fail(
                record.exc_info[1] if record.exc_info else Violation(record.getMessage())
            )
