"""Image models, by their classes."""

from tests.zoo import models

TOKENS = {"img_size": 16, "patch_size": 8, "embed_dim": 16}
ATTENTION = TOKENS | {"depth": 1, "num_heads": 2}
ANY_SIZE = ATTENTION | {"dynamic_img_size": True, "dynamic_img_pad": True}


def add(name, kind, batch, **options):
    def make():
        import timm

        return getattr(timm.models, kind)(num_classes=3, **options)

    models.add("timm", name, make, batch)


add("vision_transformer", "VisionTransformer", models.images, **ANY_SIZE)
add("eva02", "Eva", models.images, **ANY_SIZE, use_rot_pos_emb=True, swiglu_mlp=True)
add("beit", "Beit", models.crops, **ATTENTION, use_rel_pos_bias=True)
add("cait", "Cait", models.crops, **ATTENTION, depth_token_only=1, init_values=1.0)
add("xcit", "Xcit", models.images, **ATTENTION, cls_attn_layers=1)
add("mlp_mixer", "MlpMixer", models.crops, **TOKENS, num_blocks=1)
add("convmixer", "ConvMixer", models.images, dim=8, depth=1, kernel_size=3, patch_size=4)
add("poolformer", "MetaFormer", models.images, depths=[1], dims=[8])
add("big_transfer", "ResNetV2", models.images, layers=[1], channels=[128], stem_chs=32)
add("focalnet", "FocalNet", models.images, embed_dim=8, depths=[1])
add(
    "pvt_v2",
    "PyramidVisionTransformerV2",
    models.images,
    depths=[1],
    embed_dims=[8],
    num_heads=[2],
    sr_ratios=[2],
    mlp_ratios=[2],
)
