"""From a file of prompts to a head, and its acceptance on prompts that it never saw."""

import logging
import random
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil

from jaxserve.config import EngineConfig
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.startup import describe_model, load_tokenizer, pinned, start_engine
from jaxserve.errors import InputFileError, StartupError
from jaxserve.models.files import ModelFiles
from jaxserve.models.spec import ModelSpec
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.speculation.heads.eagle3 import default_aux_layers
from jaxserve.speculation.heads.head import one_layer_like
from jaxserve.training.corpus import Corpus, record_replies
from jaxserve.training.distil import Teacher, distil
from jaxserve.training.export import write_head
from jaxserve.training.prompts import read_prompts
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.new_folder import check_new_folder, new_folder

logger = logging.getLogger(__name__)

_WRITING_SHARE = 0.35
_TEMPERATURE = 0.7  # Greedy replies repeat themselves, and teach less.
_MOST_HELD_OUT = 32
_DRAFTS_MEASURED = 3


@dataclass(frozen=True, kw_only=True)
class Training:
    prompts: Path
    output: Path
    minutes: float
    epochs: float
    max_tokens: int
    draft_vocab_size: int


def train_drafter(config: EngineConfig, training: Training) -> list[float]:
    """The share of steps in which the first, second and third drafts were accepted."""
    seconds = 60 * training.minutes
    deadline = time.monotonic() + seconds
    if config.speculative_config or config.load_format == "dummy":
        raise StartupError("train-drafter takes no speculative_config and no dummy weights")
    _claim(training.output)
    config, seed = pinned(replace(config, language_model_only=True)), config.seed or 0
    files, _, spec = describe_model(config)
    if (tokenizer := load_tokenizer(config, files)) is None:
        raise StartupError("train-drafter needs the model's tokenizer")
    prompts = read_prompts(training.prompts, tokenizer)
    aux_layers = tuple(min(max(layer, 0), spec.num_layers) for layer in default_aux_layers(spec))

    started = start_engine(
        replace(config, enable_prefix_caching=False), favours_latency=False, aux_layers=aux_layers
    )
    with closing(started.engine.runner):
        held_out, prompts = _split(prompts, started.limits.max_model_len, training, seed)
        params = SamplingParams(temperature=_TEMPERATURE, max_tokens=training.max_tokens)
        room = psutil.virtual_memory().available // 4
        corpus = record_replies(started, prompts, params, _WRITING_SHARE * seconds, room)
    logger.info("Training on %s tokens", f"{len(corpus.next_ids):,}")

    vocabulary = _commonest(corpus, spec, training.draft_vocab_size)
    teacher = _teacher(files, spec, vocabulary)
    head_spec = replace(one_layer_like(spec), rope=spec.rope.as_llamas())
    seconds_left = max(deadline - time.monotonic(), seconds / 4)
    parameters = distil(head_spec, teacher, corpus, seconds_left, training.epochs, seed)
    with new_folder(training.output) as draft:
        write_head(
            draft,
            head_spec,
            aux_layers,
            parameters | {"lm_head.weight": teacher.output},
            vocabulary,
        )
    return _acceptance(config, training, held_out)


def _claim(folder: Path) -> None:
    """So that a folder which can't be written is known before the training."""
    try:
        check_new_folder(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"can't make {folder}: {error.strerror}") from error


def _split(
    prompts: list[list[int]], window: int, training: Training, seed: int
) -> tuple[list[list[int]], list[list[int]]]:
    usable = [ids for ids in prompts if 0 < len(ids) <= window - training.max_tokens]
    if len(usable) < len(prompts):
        logger.warning(
            "%d prompts leave no room for a reply, and are skipped", len(prompts) - len(usable)
        )
    if len(usable) < 2:
        raise InputFileError(
            f"{training.prompts} needs at least 2 usable prompts, and has {len(usable)}"
        )
    random.Random(seed).shuffle(usable)
    count = min(max(len(usable) // 10, 1), _MOST_HELD_OUT)
    return usable[:count], usable[count:]


def _commonest(corpus: Corpus, spec: ModelSpec, size: int) -> np.ndarray:
    """Ties go to lower ids, which a BPE vocabulary gives to its commoner tokens."""
    counts = np.bincount(corpus.next_ids[corpus.in_reply], minlength=spec.vocab_size)
    return np.sort(np.argsort(-counts, kind="stable")[:size])


def _teacher(files: ModelFiles, spec: ModelSpec, vocabulary: np.ndarray) -> Teacher:
    read = Checkpoint(files.with_weights(), spec).read
    output = read("embedding" if spec.tied_embeddings else "head")[vocabulary]
    norm = read("final_norm").astype(np.float32) + spec.outline.ends.norm.offset
    embedding, scaling = read("embedding").astype(np.float32), spec.outline.ends.logit_scaling
    output = output.astype(np.float32) / scaling.divisor  # The head's own logits aren't scaled.
    return Teacher(embedding, norm, output, scaling._replace(divisor=1))


def _acceptance(
    config: EngineConfig, training: Training, prompts: Sequence[list[int]]
) -> list[float]:
    """Measured by serving the head that was written, greedily."""
    speculation = SpeculativeConfig(
        method="eagle3",
        model=str(training.output),
        num_speculative_tokens=_DRAFTS_MEASURED,
        adaptive=False,
    )
    started = start_engine(replace(config, speculative_config=speculation), favours_latency=False)
    engine, params = started.engine, SamplingParams(temperature=0, max_tokens=training.max_tokens)
    with closing(engine.runner):
        for ids in prompts:  # The head's share of the pool may have narrowed the window.
            if len(ids) + training.max_tokens <= started.limits.max_model_len:
                engine.add(started.inputs.request({"prompt_token_ids": ids}, params, ""))
        while engine.has_work:
            engine.step()
    outcomes = engine.take_stats().draft_outcomes
    return [
        sum(accepted > depth for _, accepted in outcomes) / max(len(outcomes), 1)
        for depth in range(_DRAFTS_MEASURED)
    ]
