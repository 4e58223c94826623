"""Run by a Python that has torch. For each line it makes a GRPO update, and prints the seconds."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    name, rows, length = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    ids, advantages = torch.randint(model.config.vocab_size, (rows, length)), torch.randn(rows, 1)
    for _ in sys.stdin:
        start = time.perf_counter()
        logits = model(ids, use_cache=False).logits[:, :-1]
        logprobs = logits.gather(-1, ids[:, 1:, None])[..., 0] - logits.logsumexp(-1)
        del logits
        (-((logprobs - logprobs.detach()).exp() * advantages).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(time.perf_counter() - start, flush=True)
