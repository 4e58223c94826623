"""Run by a Python that has torch. For each line, with lists of texts, it prints the seconds."""

import json
import sys
import time

from sentence_transformers import SentenceTransformer

if __name__ == "__main__":
    model = SentenceTransformer(sys.argv[1], device="cpu")
    for line in sys.stdin:
        calls, start = json.loads(line), time.perf_counter()
        for texts in calls:
            model.encode(texts)
        print(time.perf_counter() - start, flush=True)
