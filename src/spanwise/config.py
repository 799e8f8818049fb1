"""An import path of vLLM's."""

from spanwise.core.pooling_params import PoolerConfig

__all__ = ["PoolerConfig"]
