from tests.lifecycle.conftest import held_out, model_dir  # noqa: F401
