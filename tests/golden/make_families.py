"""Remakes the checkpoints in vit/ that need no timm, and transformers' features for them.

pip install -r tests/requirements.txt && python tests/golden/make_families.py
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers as hf

HERE = Path(__file__).parent
SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGES = SIZE | {"patch_size": 4, "image_size": 16}
TOWER = IMAGES | {"intermediate_size": 24}
TEXT = {"hidden_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 2}
TEXT |= {"vocab_size": 3, "max_position_embeddings": 2}
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def models():
    registers = hf.Dinov2WithRegistersConfig(
        **IMAGES, mlp_ratio=2, num_register_tokens=3, use_swiglu_ffn=True
    )
    dinov3 = hf.DINOv3ViTConfig(
        **TOWER, num_register_tokens=2, use_gated_mlp=True, hidden_act="silu"
    )
    return {
        "registers": hf.Dinov2WithRegistersModel(registers),
        "dinov3": hf.DINOv3ViTModel(dinov3),
        "clip": hf.CLIPModel(
            hf.CLIPConfig(text_config=TEXT, vision_config=TOWER, projection_dim=2)
        ),
        "siglip": hf.SiglipVisionModel(hf.SiglipVisionConfig(**TOWER)),
    }


def main():
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    expected = {}
    for name, model in models().items():
        for path, parameter in model.named_parameters():  # Constant ones would hide a mix-up.
            parameter.normal_(1 if "norm" in path and "weight" in path else 0, 0.3)
        model.eval().save_pretrained(folder := HERE / "vit" / name)
        preprocessing = {"image_mean": MEAN, "image_std": STD}
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
        tower = model.vision_model if name == "clip" else model
        options = {"interpolate_pos_encoding": True} if name in ("clip", "siglip") else {}
        for side in (12, 24):  # The tests make the same images.
            pixels = np.random.default_rng(side).integers(256, size=(2, side, side, 3), dtype="u1")
            images = torch.tensor((pixels / 255 - MEAN) / STD).permute(0, 3, 1, 2).float()
            expected[f"{name}_{side}"] = tower(images, **options).pooler_output.numpy()
    np.savez(HERE / "families.npz", **expected)


if __name__ == "__main__":
    main()
