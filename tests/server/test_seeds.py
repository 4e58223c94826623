from jaxserve.config import EngineConfig
from jaxserve.engine.startup import start_engine
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.runner import Runner
from jaxserve.server.options import ServerOptions
from jaxserve.server.serve import open_core


def test_starts_differ_unless_seeded_and_replicas_always_do(tiny_folder, monkeypatch):
    monkeypatch.setattr(Runner, "warm_up", lambda self: None)

    def first_seed(replica=0, **settings):
        config = EngineConfig(model=str(tiny_folder), dtype="float32", **settings)
        started = start_engine(config, favours_latency=True)
        core = open_core(ServerOptions(replica=replica), started)

        def peek(engine):
            engine.add(request := started.inputs.request([7], SamplingParams(), ""))
            [sequence] = engine._completions
            engine.abort(request.key)
            return sequence.seed

        try:
            return core.loop.call(peek).result()
        finally:
            core.close()

    assert first_seed() != first_seed()
    assert first_seed(seed=0) == first_seed(seed=0) != first_seed(replica=1, seed=0)
