"""Remakes vit/ and its expected features with transformers and timm, which the tests do not need.

pip install torch torchvision transformers timm && python tests/golden/make_vit.py
"""

import json
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from safetensors.torch import save_file

OUT = Path(__file__).parent / "vit"
SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
NORMALISATION = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}


def pixels(side):
    """The tests make the same images."""
    return np.random.default_rng(side).integers(256, size=(2, side, side, 3), dtype=np.uint8)


def normalised(side, mean, std):
    return torch.tensor((pixels(side) / 255 - mean) / std).permute(0, 3, 1, 2).float()


def randomised(model):
    """Fresh biases, norms and layer scales are constant, which would hide a mix-up of them."""
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in name and "weight" in name else 0, 0.3)
    return model.eval()


def transformers_features(model, images):
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    return model.base_model(images, **options).last_hidden_state[:, 0].numpy()


def main():
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    expected = {}
    vit = {**SIZE, "image_size": 16, "intermediate_size": 24}
    for name, model in {
        "vit": transformers.ViTForImageClassification(transformers.ViTConfig(**vit)),
        "dino": transformers.ViTModel(
            transformers.ViTConfig(
                **vit, qkv_bias=False, hidden_act="gelu_new", layer_norm_eps=0.01
            )
        ),
        "dinov2": transformers.Dinov2Model(
            transformers.Dinov2Config(**SIZE, image_size=16, mlp_ratio=2)
        ),
    }.items():
        randomised(model).save_pretrained(OUT / name)
        preprocessing = {f"image_{key}": value for key, value in NORMALISATION.items()}
        (OUT / name / "preprocessor_config.json").write_text(json.dumps(preprocessing))
        for side in (12, 16, 24):
            expected[f"{name}_{side}"] = transformers_features(
                model, normalised(side, **NORMALISATION)
            )

    size = {
        "embed_dim": 16,
        "depth": 2,
        "num_heads": 2,
        "patch_size": 4,
        "mlp_ratio": 2,
        "init_values": 1.0,
    }
    architecture = "vit_base_patch16_224"
    model = randomised(
        timm.create_model(architecture, **size, img_size=16, num_classes=3, dynamic_img_size=True)
    )
    (OUT / "timm").mkdir(exist_ok=True)
    save_file(model.state_dict(), OUT / "timm" / "model.safetensors")
    config = {"architecture": architecture, "model_args": size, "pretrained_cfg": NORMALISATION}
    (OUT / "timm" / "config.json").write_text(json.dumps(config))
    for side in (12, 16, 24):
        expected[f"timm_{side}"] = model.forward_features(normalised(side, **NORMALISATION))[
            :, 0
        ].numpy()

    for name, mean, std, sides in (
        ("facebook/dinov2-small", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], (84,)),
        ("google/vit-base-patch16-224-in21k", 0.5, 0.5, (224,)),
    ):
        model = transformers.AutoModel.from_pretrained(name)
        for side in sides:
            expected[f"{Path(name).name}_{side}"] = transformers_features(
                model, normalised(side, mean, std)
            )
    np.savez(OUT.with_suffix(".npz"), **expected)


if __name__ == "__main__":
    main()
