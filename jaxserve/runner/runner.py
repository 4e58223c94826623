"""Says which programs there are, and which of them a plan launches."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.runner.adapters import Adapters
from jaxserve.runner.admission import Admitter
from jaxserve.runner.batch import BatchLayout
from jaxserve.runner.buckets import row_buckets, scored_rows, token_buckets
from jaxserve.runner.capture import Capture
from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.forward import forward
from jaxserve.runner.hidden_states import HiddenStates
from jaxserve.runner.hook_loader import ProcessorLoader, SteeringLoader
from jaxserve.runner.images import ImageEncoder
from jaxserve.runner.mask_loader import MaskLoader
from jaxserve.runner.model import Model
from jaxserve.runner.recurrent import blank_states
from jaxserve.runner.results import LaunchedStep
from jaxserve.runner.sample import sample, score
from jaxserve.runner.snapshots import RecurrentStates
from jaxserve.runner.state import Activations, Part, Rows
from jaxserve.runner.step_timer import StepTimer
from jaxserve.runner.weights import Weights
from jaxserve.sampling.adjustments import TokenTables
from jaxserve.sampling.masks import mask_bytes
from jaxserve.sampling.settings import Settings
from jaxserve.scheduler import Scoring, Sequence, StepPlan
from jaxserve.weights.lora import Adapter


class Runner:
    """Turns a `StepPlan` into launches of fixed shape."""

    def __init__(
        self, executor: Executor, model: Model, max_logprobs: int, reports_as_sampled: bool = False
    ) -> None:
        """The executor holds the model's weights already."""
        self.executor, self.model = executor, model
        limits, hooks, is_cpu = model.limits, model.hooks, executor.is_cpu
        device = is_cpu, model.backend.skips_padding
        self.token_buckets = token_buckets(limits.max_num_batched_tokens, *device)
        self._logit_buckets = row_buckets(limits.max_logits, *device)
        self.sequence_buckets = row_buckets(limits.max_num_seqs, *device)
        self._score_size = scored_rows(is_cpu)
        self.layouts = {n: BatchLayout(n, limits) for n in self.token_buckets.sizes}
        self.images = ImageEncoder(executor, model, model.vision) if model.vision else None
        images: tuple[Part, ...] = ("image_cache",) if self.images else ()
        self._forward = executor.add(
            "forward",
            Program(
                partial(forward, model),
                idle_payloads={size: layout.pack([]) for size, layout in self.layouts.items()},
                reads=("weights", "adapters", *hooks.parts("steering"), *images),
                updates=("kv", "states", "rows", "activations", *hooks.parts("captured")),
            ),
        )
        self._forward_with_images = self._forward
        if model.vision and model.vision.attends_both_ways:  # Text alone need not attend twice.
            plain = executor.programs["forward"]
            length = model.vision.num_tokens(model.vision.sizes[0])
            idle = {size: own for size, own in plain.idle_payloads.items() if size >= length}
            function = partial(forward, model, span_length=length)
            self._forward_with_images = executor.add(
                "forward_spans", replace(plain, function=function, idle_payloads=idle)
            )
        self._sample = executor.add(
            "sample",
            Program(
                partial(sample, model, max_logprobs, reports_as_sampled),
                idle_payloads=dict.fromkeys(self._logit_buckets.sizes),
                reads=("weights", "activations", "settings", "masks"),
                updates=("rows", "tables", *hooks.parts("processors")),
            ),
        )
        self._score_rows = executor.add(
            "score",
            Program(
                partial(score, model, max_logprobs),
                idle_payloads={self._score_size: np.zeros(2 + self._score_size, np.int32)},
                reads=("weights", "activations"),
            ),
        )
        self._admitters: list[Admitter | ProcessorLoader | SteeringLoader] = [
            Admitter(executor, model)
        ]
        if hooks.processors:
            self._admitters.append(ProcessorLoader(executor, model))
        if hooks.steering_layers:
            self._admitters.append(SteeringLoader(executor, model))
        self._capture = None
        if hooks.activation_layers:
            self._capture = Capture(executor, model, self._score_size)
        self._mask_loader = MaskLoader(executor, model.spec.vocab_size, limits.max_drafts > 0)
        self._adapters = Adapters(executor, model)
        self._states = None
        if limits.snapshot_blocks:
            self._states = RecurrentStates(executor, model, self._logit_buckets)
        self._hidden_states = HiddenStates(executor, model, self._score_size)
        self.weights = Weights(executor, model)
        self.weight_version, self.timer = 0, StepTimer(executor)
        self._previous: LaunchedStep | None = None
        executor.declare("state", self._blank_state)

    def launch(self, plan: StepPlan) -> LaunchedStep:
        for slot, adapter in plan.adapter_loads.items():
            self._adapters.load(slot, cast(Adapter, adapter))
        for admitter in self._admitters:
            admitter.admit(plan.admissions)
        if self._states:
            self._states.before_forward(plan)
        num_tokens = sum([chunk.length for chunk in plan.chunks])
        size = self.token_buckets.fit(num_tokens)
        samples, sampled = None, [chunk for chunk in plan.chunks if chunk.is_sampled]
        constrained = [chunk for chunk in sampled if chunk.sequence.grammar]
        drafts = self._mask_loader.read_drafts(constrained)
        has_images = self.images and any(chunk.image_rows for chunk in plan.chunks)
        launch = self._forward_with_images if has_images else self._forward
        launch(size, self.layouts[size].pack(plan.chunks))
        if constrained:
            self._mask_loader.load(sampled, self._previous, drafts)
        if num_logits := sum([1 + len(chunk.drafts) for chunk in sampled]):
            samples = self._sample(self._logit_buckets.fit(num_logits), None)
            samples.copy_to_host_async()
        if self._states:
            self._states.after_sample(plan, num_logits)
        scorings = [part for scoring in plan.scorings for part in self._score(scoring)]
        states = self._hidden_states.read(plan)
        capture = self._capture.launch(plan) if self._capture else None
        self._previous = LaunchedStep(
            num_tokens, sampled, samples, scorings, states, self.weight_version, capture
        )
        return self._previous

    def warm_up(self) -> None:
        self.executor.warm_up()

    def close(self) -> None:
        self._previous = None
        self.executor.close()

    def _score(self, scoring: Scoring) -> Iterator[tuple[Sequence, int, Array]]:
        sequence, size = scoring.sequence, self._score_size
        if sequence.params.prompt_logprobs is None:  # It wants only activations.
            return
        token_ids = sequence.token_ids[scoring.start : scoring.start + scoring.length]
        for done in range(0, len(token_ids), size):
            part = token_ids[done : done + size]
            payload = np.zeros(2 + size, np.int32)
            payload[: 2 + len(part)] = scoring.offset + done, len(part), *part
            yield sequence, len(part), self._score_rows(size, payload)

    def _blank_state(self) -> dict[Part, object]:
        model, limits = self.model, self.model.limits
        num_rows, vocab_size = limits.max_num_seqs, model.spec.vocab_size
        return model.hooks.blank_state(limits, model.spec.hidden_size) | {
            "kv": model.allocate_kv(),
            "states": blank_states(model),
            "rows": Rows.blank(num_rows, limits, jnp.zeros),
            "settings": jax.tree.map(jnp.zeros_like, Settings.blank(num_rows)),
            "tables": TokenTables.blank(num_rows, vocab_size, zeros=jnp.zeros),
            "masks": jnp.zeros((limits.max_logits, mask_bytes(vocab_size)), jnp.uint8),
            "activations": Activations.blank(
                limits.max_num_batched_tokens, model.spec.hidden_size, len(model.aux_layers)
            ),
        }
