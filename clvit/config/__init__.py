"""Configs: their keys and defaults, loading with overrides, and checks."""

from clvit.config.defaults import default_config
from clvit.config.loading import load_config

__all__ = ["default_config", "load_config"]
