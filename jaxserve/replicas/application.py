"""The Serve application: an ingress, and engines that Ray's prefix router chooses among."""

import os
from dataclasses import replace

import ray
from ray import serve

from jaxserve.config import EngineConfig
from jaxserve.replicas.ingress import Ingress
from jaxserve.replicas.replica import Replica, SetUp
from jaxserve.server.options import ServerOptions

# Its public name, in `ray.serve.llm`, can't be imported without vLLM or SGLang.
_ROUTER = (
    "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router"
    ".PrefixCacheAffinityRouter"
)
_MOST_AHEAD = 32
"""A replica with this many more open requests than another is overloaded."""
_NO_LIMIT = 10**6  # An engine bounds its own queue, and says when it is full.
_HEALTH_SECONDS = 2


def gpus_for(config: EngineConfig) -> int:
    """`serve build` calls it with no cluster to ask."""
    may_have_gpus = not ray.is_initialized() or ray.cluster_resources().get("GPU")
    uses_gpus = may_have_gpus and os.environ.get("JAX_PLATFORMS") != "cpu"
    return config.tensor_parallel_size if uses_gpus else 0


def build_application(
    config: EngineConfig, options: ServerOptions, set_up: SetUp, num_replicas: int
) -> serve.Application:
    most_ahead = min(config.max_num_seqs or _MOST_AHEAD, _MOST_AHEAD)
    router = {
        "request_router_class": _ROUTER,
        "request_router_kwargs": {"imbalanced_threshold": most_ahead, "do_eviction": True},
    }
    engines = serve.deployment(
        Replica,
        name="Engine",
        num_replicas=num_replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus_for(config)},
        request_router_config=router,
        max_ongoing_requests=_NO_LIMIT,
        max_constructor_retry_count=1,  # Only until the first has started.
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_timeout_s=options.drain_timeout,
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="Ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_NO_LIMIT,
        # It outlasts the engines, to tell of the requests that they leave.
        graceful_shutdown_timeout_s=options.drain_timeout + 5,
    )
    unguarded = replace(options, api_keys=(), allowed_origins=())
    return ingress.bind(engines.bind(config, unguarded, set_up), options)
