from tests.cli.conftest import jaxserve, served  # noqa: F401
