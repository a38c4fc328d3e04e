"""The work for a verify request: one pass over the draft, which the acceptance rule then judges."""

from sdcp_models.engine.work import Work
from sdcp_models.interface.messages import VerifyRequest
from sdcp_models.kv.block_tables import KvCache
from sdcp_models.sampling.rows import VerifyRows


class Verifying(Work):
    order = 0
    request: VerifyRequest
    rows: VerifyRows

    def ask_for_masks(self) -> None:
        if self._processor:
            draft = self.request.draft
            branches = [[*draft[:place], token] for place, token in self.request.branches]
            self._processor.ask([], [draft, *branches])

    def start(self, kv: KvCache) -> None:
        request = self.request
        self.rows = VerifyRows(
            request.rule,
            request.draft,
            request.sampling,
            request.token_draws,
            request.noise_keys,
            self._processor,
            accept_draws=request.accept_draws,
            q=request.q,
            logprobs=request.logprobs,
        )
        super().start(kv)

    def post_process(self) -> None:
        self.reply = self.rows.verdict
