"""Read the user's settings back from a `VllmConfig`."""

from vllm_plugin.config import UserSettings, get_resolved_settings


def get_user_settings(config):
    """Return the `UserSettings` fields of the resolved record."""
    resolved = vars(get_resolved_settings(config))
    return UserSettings(**{name: resolved[name] for name in vars(UserSettings())})
