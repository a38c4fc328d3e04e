export const address = (uri) => uri.replace(/^https:\/\//, "");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const figure = (value) => value.toFixed(value > 0 && value < 10 ? 1 : 0);
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (items, name) => items.reduce((total, item) => total + item[name], 0);

// Each reason why speculation is off or does not pay has a label and an explanation.
const REASONS = {
  first_token: ["first token", "The first token comes from the prefill."],
  not_requested: ["not requested", "The requests asked for no speculation."],
  saturated: [
    "verifier saturated",
    "The verifiers' batches are so full that checking drafts would slow every session. More verifiers would make room.",
  ],
  does_not_pay: [
    "drafting would not pay",
    "The drafters measured that the target is faster alone. They try again within 30 seconds.",
  ],
  no_drafter: ["no drafter", "These answers found no drafter for this model with room for them. Start another, if none is idle."],
  drafters_failed: [
    "drafters failed",
    "The drafters stalled or handed their sessions back. Their logs say why; unseeded sampling needs the cache.",
  ],
  rejected: [
    "drafts rejected",
    "The target kept rejecting whole drafts. A draft model closer to it would help.",
  ],
  low_acceptance: [
    "low acceptance",
    "Too few drafted tokens are accepted. A closer draft model or a lower temperature would help.",
  ],
  slow_rounds: [
    "slow rounds",
    "Drafting and messages take longer than the target passes that they save. A smaller or nearer drafter would help.",
  ],
};
const UNKNOWN = ["reason unknown", "The target decodes alone, and the verifier was not told why."];

export function reason(code) {
  const [label, explanation] = REASONS[code] ?? UNKNOWN;
  return { label, explanation };
}
