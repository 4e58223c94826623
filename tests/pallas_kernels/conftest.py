import os

# Mosaic's interpreter may block a thread of XLA's CPU pool for each of three warpgroups and for
# their caller. The pool has a thread for each core, and with fewer than four it can deadlock.
if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < 4:
    os.environ.setdefault("PJRT_NPROC", "4")
