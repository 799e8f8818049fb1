"""vLLM's `current_platform`, which scripts ask about the hardware."""

from spanwise.kernels.memory import release_gpu_memory
from spanwise.kernels.selection import uses_gpu
from spanwise.utils.lazy_imports import torch


class Platform:
    """Describes what `device="auto"` takes."""

    @property
    def device_type(self) -> str:
        return "cuda" if self.is_cuda() else "cpu"

    def is_cuda(self) -> bool:
        return uses_gpu("auto")

    def is_cpu(self) -> bool:
        return not self.is_cuda()

    def is_rocm(self) -> bool:
        return False

    def device_count(self) -> int:
        return torch.cuda.device_count() if self.is_cuda() else 1

    def empty_cache(self) -> None:
        release_gpu_memory()

    is_cuda_alike, is_tpu, is_xpu = is_cuda, is_rocm, is_rocm


current_platform = Platform()
