"""Configs: their keys and defaults, loading with overrides, and checks."""

from clvit.config.defaults import default_config

__all__ = ["default_config"]
