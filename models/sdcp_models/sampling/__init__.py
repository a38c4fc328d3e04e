"""Turns a batch of logits, on any device, into tokens.

The caller describes each sequence's rows of logits with a `rows.VerifyRows` or a `rows.DraftRows`,
and passes the tensor and the descriptions to `sampler.sample`. Each row goes through the `edits`
that its logits processors (`processors`, `grammar`) call for, the sampling profile (`profiles`) and
the acceptance rule (`acceptance`). `sampler.fetch` then waits for the device, and adds the results
to the descriptions.

Nothing here knows how the logits were computed, so any process that has logits can call it.
"""
