from tests.norm.conftest import always_persistent, change_rules  # noqa: F401
