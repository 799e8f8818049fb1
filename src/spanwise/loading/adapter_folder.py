"""Recognises a PEFT adapter that was named as the model."""

from pathlib import Path, PurePosixPath

from spanwise.core.errors import CheckpointError
from spanwise.loading.hub import ModelFiles
from spanwise.loading.peft.config import CONFIG
from spanwise.utils import checks
from spanwise.utils.files import read_json
from spanwise.utils.logs import logger


def check_not_adapter(files: ModelFiles, folder: Path) -> None:
    """Refuses an adapter that has no model beside it, and warns that one beside a model is not applied."""
    names = [PurePosixPath(name) for name in files.known_names() if "/" not in name]
    weights = {name.stem for name in names if name.suffix in (".safetensors", ".bin", ".pt", ".gguf")}
    has_config = (folder / "config.json").exists()
    if has_config and "adapter_model" not in weights:
        return
    usage = f'pass lora_request=LoRARequest("tuned", 1, {files.name!r}) with each request'
    if has_config and any(stem.startswith(("model", "pytorch_model")) for stem in weights):
        logger.warning("The PEFT adapter in %s (%s) is not applied unless you %s.", files.name, CONFIG, usage)
    elif adapter := read_json(files.fetch([CONFIG]) / CONFIG):
        base = checks.quoted(adapter.get("base_model_name_or_path") or "BASE_MODEL")
        raise CheckpointError(
            f"{files.name} is a PEFT adapter ({CONFIG}), not a whole model. Load its base model with LLM({base}), "
            f"and {usage}. To serve it, run: spanwise serve {base} --lora-modules tuned={files.name}"
        )
