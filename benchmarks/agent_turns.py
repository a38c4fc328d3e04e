"""What an agent's turns cost, with and without speculation: `python -m benchmarks.agent_turns URL`.

The conversation in prompts/agent.json was recorded from SmolLM3-3B, as it worked on a small
repository with real tools. Each turn sends the recorded history, so both sides get the same prompts
whatever they answer, and each side has a cache scope of its own. A second argument names another
recording, which is the body of a request to the Messages API.
"""

import json
import sys
import time
import uuid
from pathlib import Path

import anthropic

RECORDING = Path(__file__).with_name("prompts") / "agent.json"
MAX_TOKENS = 600


def turn(client, body, salt, speculate):
    """Return the reply, its rounds, and the seconds to its first block and to its end."""
    own = {"temperature": 0, "cache_salt": salt, "sdcp": {"speculate": speculate}}
    started, first_s = time.monotonic(), None
    with client.messages.stream(**body, max_tokens=MAX_TOKENS, extra_body=own) as stream:
        for event in stream:
            if event.type == "content_block_start":
                first_s = first_s or time.monotonic() - started
            elif event.type == "message_delta":
                rounds = event.usage.sdcp["rounds"]
        return stream.get_final_message(), rounds, first_s, time.monotonic() - started


def main(url, recording=RECORDING):
    client = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="unused")
    recorded = json.loads(Path(recording).read_text("utf-8"))
    history, model = recorded["messages"], client.models.list().data[0].id
    salts = {speculate: str(uuid.uuid4()) for speculate in (True, False)}
    totals, earlier = {True: [], False: []}, 0
    print("turn  prompt  reused  answer  rounds  first block, s  whole, s  plain, s  ratio")
    ends = [index for index, message in enumerate(history) if message["role"] == "assistant"]
    for number, end in enumerate(ends, start=1):
        body = recorded | {"model": model, "messages": history[:end]}
        plain, _, _, plain_s = turn(client, body, salts[False], False)
        reply, rounds, first_s, whole_s = turn(client, body, salts[True], True)
        texts = [[b.model_dump(exclude={"id"}) for b in own.content] for own in (plain, reply)]
        assert texts[0] == texts[1], "speculation changed the answer"
        cached = reply.usage.cache_read_input_tokens
        reused = f"{min(1, cached / earlier):.1%}" if earlier else ""
        earlier = cached + reply.usage.input_tokens
        totals[True].append(whole_s)
        totals[False].append(plain_s)
        print(
            f"{number:4}  {earlier:6}  {reused:>6}  {reply.usage.output_tokens:6}"
            f"  {rounds:6}  {first_s:14.2f}"
            f"  {whole_s:8.2f}  {plain_s:8.2f}  {plain_s / whole_s:5.2f}",
            flush=True,
        )
    whole_s, plain_s = sum(totals[True]), sum(totals[False])
    print(f"all turns: {whole_s:.1f} s against {plain_s:.1f} s, {plain_s / whole_s:.2f} times")


if __name__ == "__main__":
    main(*sys.argv[1:])
