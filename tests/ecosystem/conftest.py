from tests.support.programs import _keep_compiled_code  # noqa: F401
