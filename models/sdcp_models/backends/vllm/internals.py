"""All that we use of vLLM beyond its public interface. `check` names whatever has changed.

`Core` drives vLLM's own scheduler and executor, one step at a time. vLLM is always configured for
speculation, with the model's head or with `OutsideDrafts`, which proposes nothing. For a step we
give the scheduler the length of each request's draft, and `WorkerExtension` writes its tokens
where a speculator would have. The extension also replaces the model runner's `sample`, so that our
rules say how many drafts stand, and vLLM rolls back the rest as it does its own.
"""

import inspect
import math
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, MambaManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.gpu.spec_decode import speculator_config

from sdcp_models.backends.vllm.judging import Order, judge
from sdcp_models.backends.vllm.messages import CacheGroup, Facts
from sdcp_models.device_copies import upload
from sdcp_models.errors import ModelError
from sdcp_models.interface.messages import Refusal, VerifyReply

OUTSIDE_DRAFTS = "sdcp"
"""The speculative method for a model without a head."""
WORKER_EXTENSION = f"{__name__}.WorkerExtension"

# Python would let us set these attributes, and replace `sample`, even if vLLM had dropped them.
_SET_ON_A_REQUEST = ("spec_token_ids", "next_decode_eligible_step", "prefix_cache_hit_limit")
_SAMPLE_PARAMETERS = ["hidden_states", "input_batch", "grammar_output"]
_USED_OF_THE_SCHEDULER = (
    *(
        "running",
        "requests",
        "dynamic_sd_lookup",
        "max_num_active_reqs",
        "max_num_scheduled_tokens",
    ),
    *("kv_cache_manager.get_computed_blocks", "kv_cache_config.kv_cache_groups"),
)
_USED_OF_THE_RUNNER = (
    *("sample", "req_states.draft_tokens", "req_states.req_id_to_index", "attn_groups"),
    "model_state.compute_sample_logits",
)


def check(name: str, holder: Any, paths: Iterable[str]) -> None:
    for path in paths:
        try:
            reduce(getattr, path.split("."), holder)
        except AttributeError:
            raise ModelError(f"this vLLM has changed: it has no {name}.{path}") from None


class Scheduled(NamedTuple):
    end: int
    """The length of the request's text after the step's last token."""
    drafts: list[int]
    is_mid_prefill: bool


class Outcome(NamedTuple):
    verdict: VerifyReply | Refusal | None
    emitted: list[int]
    head_draft: list[int]


class Core:
    def __init__(self, engine_args: Any, vocab: int, ray_path: str) -> None:
        # With this usage context, the limits on a batch are those that `vllm serve` chooses.
        config = self._config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
        if config.parallel_config.use_ray:
            config.parallel_config.ray_runtime_env = {"env_vars": {"PYTHONPATH": ray_path}}
        self._core = EngineCore(config, Executor.get_class(config), collect_stats=False)
        self._scheduler = scheduler = self._core.scheduler
        check("Scheduler", scheduler, _USED_OF_THE_SCHEDULER)
        check("Request", self._request("", [0], "", True), _SET_ON_A_REQUEST)
        self._rpc = self._core.model_executor.collective_rpc
        rolls_back = all(self._rpc("sdcp_start", args=(vocab,)))
        # With 0, each drafted token is judged before the next is computed, which is slow but right.
        self.draft_tokens: int = config.num_scheduled_spec_tokens if rolls_back else 0
        self.max_sessions: int = scheduler.max_num_active_reqs
        self.tokens_computed = 0
        """The sum of the scheduler's `total_num_scheduled_tokens` over all steps."""

    def facts(self) -> Facts:
        model, pool = self._config.model_config, self._scheduler.kv_cache_config
        return Facts(
            device=self._config.device_config.device_type,
            dtype=str(model.dtype).removeprefix("torch."),
            quantization=model.quantization,
            context=model.max_model_len,
            vocab=model.get_vocab_size(),
            batch_tokens=self._scheduler.max_num_scheduled_tokens,
            max_sessions=self.max_sessions,
            draft_tokens=self.draft_tokens,
            blocks=pool.num_blocks - 1,  # vLLM keeps one for itself.
            groups=[
                self._group(group) for group in pool.kv_cache_groups if not group.host_resident
            ],
        )

    def _group(self, group: Any) -> CacheGroup:
        config, size = self._config, group.block_size
        most = group.max_allocated_blocks_per_request(config)
        if issubclass(group.manager_cls, (MambaManager, CircularBufferManager)):
            return CacheGroup(size, state_blocks=most)
        context = config.model_config.max_model_len
        window = group.manager_cls.max_admission_blocks(group.manager_config, size, 0, context)
        shards = config.parallel_config.decode_context_parallel_size if group.dcp_sharded else 1
        return CacheGroup(size * shards, window and window * size)

    def usage(self) -> float:
        self._core.model_executor.check_health()
        return float(self._scheduler.get_kv_cache_usage())

    def add(self, name: str, tokens: list[int], salt: str, pauses: bool, most_cached: int) -> None:
        """Open a request, or add the next chunk to a paused one."""
        request = self._request(name, tokens, salt, pauses)
        request.prefix_cache_hit_limit = most_cached
        self._scheduler.add_request(request)

    def _request(self, name: str, tokens: list[int], salt: str, pauses: bool) -> Any:
        most = 1 if pauses else self._config.model_config.max_model_len
        # A head drafts greedily at temperature 0. Our sampler reads none of these settings.
        params = SamplingParams(temperature=0, max_tokens=most, ignore_eos=True)
        hasher = None if name in self._scheduler.requests else self._core.request_block_hasher
        return Request(
            name, tokens, params, None, cache_salt=salt, block_hasher=hasher, resumable=True
        )

    def cached(self, name: str) -> int:
        """Return how many tokens of a new request the prefix cache has."""
        request = self._scheduler.requests[name]
        return int(self._scheduler.kv_cache_manager.get_computed_blocks(request)[1])

    def computed(self, name: str) -> int:
        return int(self._scheduler.requests[name].num_computed_tokens)

    def is_waiting_for_us(self, name: str, is_paused: bool) -> bool:
        """Return whether a request is in the state that we expect. vLLM ends one at its context."""
        expected = RequestStatus.WAITING_FOR_STREAMING_REQ if is_paused else RequestStatus.RUNNING
        request = self._scheduler.requests.get(name)
        return request is not None and request.status == expected

    def abort(self, name: str) -> None:
        self._scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def schedule(
        self, drafts: Mapping[str, list[int]], newest_first: Iterable[str], head_tokens: int
    ) -> tuple[dict[str, Scheduled], set[str]]:
        """Schedule only the requests in `drafts`. Return those in the step, and the preempted."""
        scheduler, requests = self._scheduler, self._scheduler.requests
        running = [requests[name] for name in newest_first]
        running = [request for request in running if request.status == RequestStatus.RUNNING]
        for request in running:
            draft = drafts.get(request.request_id)
            request.next_decode_eligible_step = math.inf if draft is None else 0
            request.spec_token_ids = [] if request.is_prefill_chunk else draft or []
        # vLLM preempts from the end of this list, so the requests that we leave out go first.
        scheduler.running = sorted(running, key=lambda request: request.next_decode_eligible_step)
        self._step = step = scheduler.schedule()
        step.num_spec_tokens_to_schedule = min(head_tokens, self.draft_tokens)
        self.tokens_computed += step.total_num_scheduled_tokens
        drafted = step.scheduled_spec_decode_tokens
        return {
            name: Scheduled(own.num_computed_tokens, drafted.get(name, []), own.is_prefill_chunk)
            for name in step.num_scheduled_tokens
            for own in [requests[name]]
        }, step.preempted_req_ids

    def execute(self, orders: dict[str, Order]) -> dict[str, Outcome]:
        """Run the step that was scheduled last."""
        (output, outcomes), *other_ranks = self._rpc("sdcp_step", args=(self._step, orders))
        for _, theirs in other_ranks:
            if any(theirs[name].emitted != own.emitted for name, own in outcomes.items()):
                raise RuntimeError("vLLM's workers sampled different tokens")
        self._scheduler.update_from_output(self._step, output)
        return dict(outcomes)


class WorkerExtension:
    """vLLM mixes this class into its worker, on every rank."""

    model_runner: Any

    def sdcp_start(self, vocab: int) -> bool:
        """Prepare the model runner, and return whether all its layers can take drafts back."""
        from vllm.v1.worker.gpu import model_runner  # A platform is set up before this may load.
        from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridAttnMetadata

        runner = self.model_runner
        check("model_runner", model_runner, ["sort_batch_req_ids"])
        check("GPUModelRunner", runner, _USED_OF_THE_RUNNER)
        if list(inspect.signature(runner.sample).parameters) != _SAMPLE_PARAMETERS:
            raise ModelError("this vLLM has changed: GPUModelRunner.sample has other parameters")
        self._sdcp_vocab, model_runner.sort_batch_req_ids = vocab, _decodes_first
        told = MambaHybridAttnMetadata(torch.zeros(0)).get_extra_attn_kwargs
        groups = [group for groups in runner.attn_groups for group in groups]
        recurrent = [group for group in groups if isinstance(group.kv_cache_spec, MambaSpec)]
        return all(
            "num_accepted_tokens" in told(own.get_metadata_builder(0), 0) for own in recurrent
        )

    @torch.inference_mode()
    def sdcp_step(self: Any, step: Any, orders: dict[str, Order]) -> tuple[Any, dict[str, Outcome]]:
        runner, states = self.model_runner, self.model_runner.req_states

        def slots(names: Iterable[str]) -> Tensor:
            return upload([states.req_id_to_index[n] for n in names], torch.long, runner.device)

        if drafts := step.scheduled_spec_decode_tokens:
            drafted = _padded(drafts.values(), states.draft_tokens.shape[1])
            states.draft_tokens[slots(drafts)] = upload(drafted, torch.long, runner.device)
        runner.sample = partial(_sample, runner, orders, self._sdcp_vocab)
        if (output := self.execute_model(step)) is None:
            output = self.sample_tokens(None).get_output()
        head_drafts: list[list[int]] = [[] for _ in orders]
        if orders and (m := step.num_spec_tokens_to_schedule) and not step.skip_drafts:
            head_drafts = states.draft_tokens[slots(orders), :m].tolist()
        return output, {
            name: Outcome(order.verdict, order.emitted(), draft)
            for (name, order), draft in zip(orders.items(), head_drafts, strict=True)
        }


def _decodes_first(counts: dict[str, int], drafts: dict[str, list[int]], _: int) -> list[str]:
    """Order a batch. vLLM would put a prefill of K + 1 tokens before a decode with no draft.

    Mamba layers treat every request after the first prefill as a prefill. They would then read the
    decode's state from before the drafts that it accepted last.
    """
    return sorted(counts, key=lambda name: (not drafts.get(name), counts[name]))


def _sample(
    runner: Any, by_name: dict[str, Order], vocab: int, hidden: Tensor, batch: Any, _: None
) -> tuple[Any, Tensor, Tensor]:
    def logits_at(places: list[int]) -> Tensor:
        states = hidden[upload(places, torch.long, hidden.device)]
        logits: Tensor = runner.model_state.compute_sample_logits(states)
        return logits[:, :vocab].float()

    orders = [by_name[name] for name in batch.req_ids]
    judge(orders, batch.query_start_loc_np[1 : len(orders) + 1].tolist(), logits_at)
    emitted = [order.emitted() for order in orders]
    sampled = list(map(len, emitted))
    rejected = [n and len(own.drafts) + 1 - n for own, n in zip(orders, sampled, strict=True)]
    tokens = upload(_padded(emitted, max(1, *sampled)), torch.long, hidden.device)
    counts = [upload(values, torch.int32, hidden.device) for values in (sampled, rejected)]
    output = resolve_obj_by_qualname("vllm.v1.worker.gpu.sample.output.SamplerOutput")
    return output(tokens, None, None, *counts), counts[0], counts[1]


def _padded(rows: Iterable[list[int]], width: int) -> list[list[int]]:
    return [row + [-1] * (width - len(row)) for row in rows]


class OutsideDrafts(speculator_config.SpeculatorConfig):  # type: ignore[misc]
    speculator_class = f"{__package__}.no_speculator.NoSpeculator"

    @classmethod
    def default_model(cls, _: Any) -> str:
        return OUTSIDE_DRAFTS


speculator_config.register_speculative_method(OUTSIDE_DRAFTS, OutsideDrafts)
