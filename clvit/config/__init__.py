"""Configs: their keys and defaults, loading with overrides, and checks."""

from clvit.config.arcl import arcl_config
from clvit.config.defaults import default_config

__all__ = ["arcl_config", "default_config"]
