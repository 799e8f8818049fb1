"""An import path of vLLM's."""

from spanwise.core.pooling_params import PoolingParams

__all__ = ["PoolingParams"]
