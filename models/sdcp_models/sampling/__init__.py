"""From a batch of logits to tokens: processors, sampling profiles and the acceptance rules."""
