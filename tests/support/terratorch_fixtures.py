"""Writes tests/data/prithvi-models. Run `python -m tests.support.terratorch_fixtures` where terratorch is installed."""

import copy
import json

import torch
from safetensors.torch import save_file
from terratorch.models import EncoderDecoderFactory
from terratorch.models.backbones.prithvi_mae import PrithviMAE

from tests.support.prithvi_models import CASES, CONFIGS, FIXTURES, FULL_SIZES, STRIDE, fingerprint, full_size, weight


def segmenter(args):
    return EncoderDecoderFactory().build_model("segmentation", **copy.deepcopy(args))


def shapes_of(model):
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def outputs_of(model, tile):
    coordinates = {name: tensor for name, tensor in tile.items() if name != "pixel_values"}
    pixels = tile["pixel_values"]
    if isinstance(model, PrithviMAE):
        model.encoder.num_frames = pixels.shape[2]  # it shares the patches among this many dates
        return {"tokens": model.encoder.forward_features(pixels, **coordinates)[-1][0]}
    outputs = {"logits": model(pixels, **coordinates).output[..., ::STRIDE, ::STRIDE]}
    if not any(side % (2 * model.patch_size[-1]) for side in pixels.shape[-2:]):
        outputs["tokens"] = model.encoder(pixels, **coordinates)[-1][0]
    return outputs


def main():
    shapes, outputs = {}, {}
    for kind, config in CONFIGS.items():
        if "architecture" in config:
            model = PrithviMAE(**config["pretrained_cfg"])
        else:
            model = segmenter(config["model"]["init_args"]["model_args"])
        shapes[kind] = shapes_of(model)
        random = {name: weight(name, shape) for name, shape in shapes[kind].items() if not name.endswith("pos_embed")}
        model.eval().requires_grad_(False).load_state_dict(model.state_dict() | random)
        for at, tile in enumerate(CASES[kind]):
            outputs |= {f"{kind}.{at}.{name}": own.contiguous() for name, own in outputs_of(model, tile).items()}
    with torch.device("meta"):
        full = {" ".join(pair): fingerprint(shapes_of(segmenter(full_size(*pair)))) for pair in FULL_SIZES}
    FIXTURES.mkdir(exist_ok=True)
    save_file(outputs, FIXTURES / "outputs.safetensors")
    (FIXTURES / "shapes.json").write_text(json.dumps(shapes, separators=(",", ":")) + "\n")
    (FIXTURES / "full_sizes.json").write_text(json.dumps(full, indent=1) + "\n")


if __name__ == "__main__":
    main()
