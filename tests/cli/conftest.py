import pytest

from jaxserve.cli import app, engine_flags


@pytest.fixture
def jaxserve(monkeypatch, capsys):
    """Runs the command in this process, without changing the process's settings."""
    monkeypatch.setattr(app, "set_up_logging", lambda: None)
    monkeypatch.setattr(app, "exit_on_signals", lambda: None)
    monkeypatch.setattr(engine_flags, "set_up_jax", lambda config: None)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["jaxserve", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            app.main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def served(jaxserve, monkeypatch):
    """What `jaxserve serve` would start."""

    def parse(flags):
        calls = []
        monkeypatch.setattr("jaxserve.server.serve.serve", lambda *given: calls.append(given))
        assert jaxserve("serve", "name", *flags.split()) == (0, "", "")
        return calls[0]

    return parse
