"""Run by a Python that has torch. For each line "USERS IN OUT SAMPLES" it prints the seconds."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
    for line in sys.stdin:
        users, tokens_in, tokens_out, samples = map(int, line.split())
        ids = torch.randint(model.config.vocab_size, (users, tokens_in))
        lengths = {"min_new_tokens": tokens_out, "max_new_tokens": tokens_out}
        sampling = {"do_sample": samples > 1, "num_return_sequences": samples}
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), **sampling, **lengths)
        print(time.perf_counter() - start, flush=True)
