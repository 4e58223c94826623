from jaxserve.config import EngineConfig
from jaxserve.engine.startup import start_engine
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.runner import Runner
from jaxserve.server.options import ServerOptions
from jaxserve.server.serve import open_model


def test_starts_differ_unless_seeded_and_replicas_always_do(tiny_folder, monkeypatch):
    monkeypatch.setattr(Runner, "warm_up", lambda self: None)

    def first_seed(replica=0, **settings):
        config = EngineConfig(model=str(tiny_folder), dtype="float32", **settings)
        model = open_model(
            ServerOptions(replica=replica), start_engine(config, favours_latency=True)
        )

        def peek(engine):
            engine.add(job := model.inputs.job([7], SamplingParams(), ""))
            [request] = engine._samples
            engine.abort(job)
            return request.seed

        try:
            return model.loop.call(peek).result()
        finally:
            model.loop.close()

    assert first_seed() != first_seed()
    assert first_seed(seed=0) == first_seed(seed=0) != first_seed(replica=1, seed=0)
