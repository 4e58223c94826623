"""From settings to a loaded engine. Whatever can be refused is, before any weights are read."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxserve.config import EngineConfig, Limits
from jaxserve.engine.adapters import AdapterLibrary
from jaxserve.engine.engine import Engine
from jaxserve.engine.forks import refuse_after_fork
from jaxserve.engine.inputs import InputProcessor
from jaxserve.engine.messages import EngineInfo
from jaxserve.errors import StartupError
from jaxserve.models.files import ModelFiles, read_json
from jaxserve.models.generation_config import read_eos_token_ids, read_sampling_defaults
from jaxserve.models.overrides import apply_overrides
from jaxserve.models.registry import read_spec
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.backend import Backend, choose_backend
from jaxserve.ops.checks.faults import AttentionNeeds, Needs
from jaxserve.ops.interface import PageShape
from jaxserve.ops.quantize import kv_dtype
from jaxserve.pooling.description import PoolingModel, describe, pools
from jaxserve.requests.hooks import Hooks
from jaxserve.requests.pooling import abilities
from jaxserve.runner import Runner
from jaxserve.runner.executor import Executor
from jaxserve.runner.gpu_options import gpu_options
from jaxserve.runner.hooks import StepHooks
from jaxserve.runner.hosts import Hosts
from jaxserve.runner.memory import measure_devices
from jaxserve.runner.mesh import choose_mesh
from jaxserve.runner.model import Model
from jaxserve.runner.offload import Offloader
from jaxserve.runner.sizing import DrafterRequirements, Sizing
from jaxserve.runner.state import Part
from jaxserve.speculation.drafter import Target
from jaxserve.speculation.methods import open_drafter
from jaxserve.speculation.speculator import Speculator
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.vision.registry import read_vision
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.loading import load_decoder
from jaxserve.weights.saving import Source
from jaxserve.weights.sharding import check_size
from jaxserve.weights.tower import has_tower, load_tower

logger = logging.getLogger(__name__)

# No program depends on these, but through the limits or the drafter. Every other setting is part of
# a stored program's key.
_HOST_SETTINGS = {
    "model",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "download_dir",
    "allow_control_tokens",
    "skip_tokenizer_init",
    "load_format",
    "generation_config",
    "override_generation_config",
    "seed",
    "target_itl_ms",
    "long_prefill_token_threshold",
    "scheduling_policy",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "async_scheduling",
    "speculative_config",
    "structured_outputs_config",
}


class Started(NamedTuple):
    engine: Engine
    """Hand it to an `EngineCore`. Before that, `engine.runner.warm_up()` compiles everything."""
    inputs: InputProcessor
    adapters: AdapterLibrary
    source: Source
    load_weights: Callable[[Path | None], list[jax.Array]]
    """Reads them from a folder, or else the model's, as the devices hold them."""

    @property
    def limits(self) -> Limits:
        return self.inputs.info.limits


def _read_config(config: EngineConfig, files: ModelFiles) -> dict[str, Any]:
    is_dummy = config.load_format == "dummy"  # Files that describe the weights then mean nothing.
    given = read_json(files.folder / "config.json") if is_dummy else files.config_json()
    return apply_overrides(given, config.hf_overrides or {})


def describe_pooling(config: EngineConfig, files: ModelFiles) -> PoolingModel | None:
    """None for a model that generates."""
    config_json = _read_config(config, files)
    return describe(config, files, config_json) if pools(config, files, config_json) else None


def describe_model(
    config: EngineConfig, files: ModelFiles | None = None
) -> tuple[ModelFiles, dict[str, Any], ModelSpec]:
    """Its files, its `config.json` and its shape."""
    files = files or model_files(config)
    config_json = _read_config(config, files)
    if pools(config, files, config_json):
        raise StartupError(
            "this needs a model that generates. With LLM, or with jaxserve serve on one device, "
            f"this one can {abilities(describe(config, files, config_json).offer)}"
        )
    check_size(spec := read_spec(config_json), size := config.tensor_parallel_size)
    if spec.scheme and not config.kv_cache_dtype.startswith("fp8"):
        spec = replace(spec, scheme=replace(spec.scheme, has_kv_scales=False))
    spec = replace(spec.quantised_as(config.quantization), num_shards=size)
    return files, config_json, spec.adapting(config.lora_target_modules)


def pinned(config: EngineConfig) -> EngineConfig:
    """For several starts that must be of one commit, whatever is pushed to the Hub meanwhile."""
    commits = {"revision": describe_model(config)[0].commit}
    if _has_own_tokenizer(config):
        commits["tokenizer_revision"] = _tokenizer_files(config).commit
    return replace(config, **commits)  # type: ignore[arg-type]


def model_files(config: EngineConfig) -> ModelFiles:
    return ModelFiles.open(config.model, config.revision, config.download_dir)


def _tokenizer_files(config: EngineConfig) -> ModelFiles:
    name = config.tokenizer or config.model
    return ModelFiles.open(name, config.tokenizer_revision, config.download_dir)


def _has_own_tokenizer(config: EngineConfig) -> bool:
    return config.tokenizer not in (None, config.model) or bool(config.tokenizer_revision)


def load_tokenizer(config: EngineConfig, model: ModelFiles | None = None) -> Tokenizer | None:
    if config.skip_tokenizer_init:
        return None
    if _has_own_tokenizer(config):
        model = _tokenizer_files(config)
    folder = (model or model_files(config)).folder
    if Tokenizer.exists_in(folder):
        return Tokenizer(folder, config.allow_control_tokens)
    if config.tokenizer:
        raise StartupError(f"{config.tokenizer!r} holds no tokenizer")
    return None


def start_engine(
    config: EngineConfig,
    *,
    favours_latency: bool,
    aux_layers: tuple[int, ...] = (),
    mesh: Mesh | None = None,
    hosts: Hosts | None = None,
    hooks: Hooks | None = None,
    files: ModelFiles | None = None,
) -> Started:
    """`aux_layers` are layers whose inputs each step keeps, where no drafter decides that."""
    refuse_after_fork()
    files, config_json, spec = describe_model(config, files)
    if spec.scheme and config.load_format == "dummy":
        raise StartupError(
            "load_format 'dummy' makes only floats: set quantization_config to null in "
            "hf_overrides, and quantization to fp8 or int4"
        )
    folder, step_hooks = files.folder, StepHooks.of(hooks, spec)
    sampling_defaults = read_sampling_defaults(
        config.generation_config, folder, config.override_generation_config or {}
    )

    vision = read_vision(config, folder, config_json, spec)
    mesh = mesh or choose_mesh(spec.num_shards, hosts.count if hosts else 1)
    device = mesh.local_devices[0]

    def backend_for(spec: ModelSpec) -> Backend:
        layers = dict.fromkeys(
            AttentionNeeds(
                own.query_heads,
                PageShape(config.block_size, own.kv_heads, own.head_dim),
                own.window,
                own.soft_cap,
                own.has_sinks,
                spec.rope.share,
            )
            for own in spec.device_pages.values()
        )
        stored = kv_dtype(config.kv_cache_dtype)
        states = dict.fromkeys(own for own in spec.device_states.values() if own.value_heads)
        needs = Needs(
            tuple(layers), stored, spec.needs_matmul_kernel, spec.hidden_size, tuple(states)
        )
        return choose_backend(device, config.dtype, config.attention_backend, needs)

    backend, factory = backend_for(spec), None
    if speculation := config.speculative_config:
        target = Target(
            config=config,
            speculation=speculation,
            spec=spec,
            files=files,
            backend_for=backend_for,
        )
        factory = open_drafter(target)
    requirements = factory.requirements if factory else DrafterRequirements(aux_layers=aux_layers)
    memory = measure_devices(mesh.local_devices)
    if hosts:
        memory = hosts.agree(replace(config, revision=files.commit), config_json, backend, memory)
    samples_in_xla = backend.choice.name == "xla"
    sizing = Sizing(
        config,
        spec,
        backend.dtype,
        memory,
        favours_latency,
        requirements,
        samples_in_xla,
        step_hooks,
        vision,
    )
    limits = _limits(sizing, config)

    tokenizer = load_tokenizer(config, files)
    if tokenizer is None:  # There is no text to find them in.
        sampling_defaults.pop("stop", None)
    eos_token_ids = read_eos_token_ids(folder, config_json)
    if tokenizer and tokenizer.hugging_face.eos_token_id is not None:
        eos_token_ids.add(tokenizer.hugging_face.eos_token_id)
    checkpoint = None if config.load_format == "dummy" else Checkpoint(files.with_weights(), spec)
    reader = checkpoint.read if checkpoint else None
    tensors = checkpoint.files if checkpoint else None
    if vision and not (tokenizer and (tensors is None or has_tower(tensors, vision))):
        logger.info("The checkpoint has no %s: text only", "tower" if tokenizer else "tokenizer")
        vision, sizing = None, replace(sizing, vision=None)
        limits = _limits(sizing, config)
    if limits.max_model_len not in (config.max_model_len, spec.max_positions):
        lengths = spec.max_positions, limits.max_model_len
        logger.warning("Lowering max_model_len from %d to the KV pool's %d tokens", *lengths)
    info = EngineInfo(
        config=config,
        limits=limits,
        vocab_size=spec.vocab_size,
        eos_token_ids=frozenset(token for token in eos_token_ids if 0 <= token < spec.vocab_size),
        sampling_defaults=sampling_defaults,
        tokenizer_folder=tokenizer.folder if tokenizer else None,
        hooks=step_hooks.offer(spec),
        preprocessor=vision.preprocessor if vision else None,
    )
    adapters = AdapterLibrary(config, spec, backend.dtype, reader)

    drafter = (requirements, factory.facts if factory else None)
    facts = _device_settings(config), config_json, spec, limits, backend, drafter, step_hooks.facts
    options = gpu_options(backend) if device.platform == "gpu" else None
    executor = Executor(mesh, None if backend.is_interpreted else (facts, vision), options)

    def load_weights(checkpoint: Checkpoint | None) -> tuple[list[jax.Array], Any]:
        stored = checkpoint.read_as_stored if checkpoint else None
        decoder = load_decoder(spec, stored, backend.dense, backend.dtype, mesh, config.seed or 0)
        return jax.tree.flatten(decoder)

    def load_weights_again(other: Path | None) -> list[jax.Array]:
        """The files are opened and checked anew, since they may have been replaced."""
        place = other or folder
        leaves, found = load_weights(Checkpoint(place, spec) if other or checkpoint else None)
        if found != structure:
            raise StartupError(f"the weights in {place} are no longer in the same format")
        return leaves

    weights, structure = load_weights(checkpoint)
    executor.state = executor.state._replace(weights=weights)
    model = Model(
        spec, backend, limits, structure, requirements.aux_layers, len(limits.groups), step_hooks
    )
    if vision:
        tower, tower_structure = load_tower(
            vision, tensors, backend.dense, backend.dtype, mesh, config.seed or 0
        )
        executor.state = executor.state._replace(tower=tower)
        model = replace(model, vision=vision, tower_structure=tower_structure)
    runner = Runner(
        executor, model, info.max_logprobs, config.logprobs_mode == "processed_logprobs"
    )
    speculator = (
        Speculator(speculation, factory.build(runner), runner) if speculation and factory else None
    )
    cached: tuple[Part, ...] = ("kv", *(speculator.drafter.cached_pools if speculator else ()))
    offloader = (
        Offloader(executor, cached, limits.num_host_blocks) if limits.num_host_blocks else None
    )
    if not memory.is_cpu:  # Autotuning needs memory, which the pool is about to take.
        executor.compile_all(served_only=True, threads=sizing.compile_threads)
    executor.allocate()
    logger.info(
        "KV pool: %s tokens. Up to %s tokens a request, %s tokens a step, %s requests at once",
        f"{limits.pool_tokens:,}",
        f"{limits.max_model_len:,}",
        f"{limits.max_num_batched_tokens:,}",
        f"{limits.max_num_seqs:,}",
    )
    engine = Engine(config, limits, runner, tokenizer, speculator, offloader)
    source = Source.of(folder, config_json, checkpoint)
    return Started(engine, InputProcessor(info, tokenizer), adapters, source, load_weights_again)


def _limits(sizing: Sizing, config: EngineConfig) -> Limits:
    try:
        return sizing.limits()
    except StartupError as error:
        if config.enable_chunked_prefill or config.max_num_batched_tokens:
            raise
        raise StartupError(
            f"{error}. Without chunked prefill a step needs room for the longest prompt: turn "
            "enable_chunked_prefill on, or lower max_model_len"
        ) from error


def _device_settings(config: EngineConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name not in _HOST_SETTINGS}
