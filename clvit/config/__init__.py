"""Configs: their keys and defaults, loading with overrides, and checks."""

from clvit.config.arcl import arcl_config
from clvit.config.defaults import default_config
from clvit.config.hc2d import hc2d_config
from clvit.config.photos import photos_config
from clvit.config.recommended import recommended_config

__all__ = ["arcl_config", "default_config", "hc2d_config", "photos_config", "recommended_config"]
