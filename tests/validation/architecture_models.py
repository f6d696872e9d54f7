"""The architectures that architectures.py exports. They are kept shallow and narrow: depth adds no new operators."""

from typing import Any

import torch
from architecture_exports import Architecture, KerasArchitecture, Layout, Size, TorchArchitecture
from torch import nn
from torch_export import Builder, adapted, from_timm, from_torchvision, from_transformers, logits_of
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

IMAGE: Layout = {"input": ("batch", 3, "height", "width")}
TOKENS: Layout = {"input_ids": ("batch", "sequence"), "attention_mask": ("batch", "sequence")}
LAYERS, HEADS, HEAD_WIDTH = 2, 4, 16
TEXT = {
    "vocab_size": 200,
    "hidden_size": HEADS * HEAD_WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "pad_token_id": 0,
}


def image_size(batch: int, height: int, width: int) -> Size:
    return {"batch": batch, "height": height, "width": width}


def any_image(builder: Builder, *, dynamo: bool = False, side: int = 128) -> Architecture:
    """The target is not square, so that an answer which mixes up height and width is caught."""
    return TorchArchitecture(
        builder_for=lambda _: builder,
        layout=IMAGE,
        exported=image_size(1, side, side),
        target=image_size(3, side + 64, side + 128),
        dynamo=dynamo,
    )


def sized_image(name: str, sides: tuple[int, int], *, dynamo: bool = False, **settings: Any) -> Architecture:
    """A timm model that is built for one resolution."""
    return TorchArchitecture(
        builder_for=lambda size: from_timm(name, img_size=size["height"], **settings),
        layout=IMAGE,
        exported=image_size(1, sides[0], sides[0]),
        target=image_size(3, sides[1], sides[1]),
        built_in=("height", "width"),
        dynamo=dynamo,
    )


def sized_transformer(class_name: str, **settings: Any) -> Architecture:
    """The same for an image model of transformers."""

    def builder_for(size: Size) -> Builder:
        sizes = TEXT | {"image_size": size["height"], "intermediate_size": 96}
        return adapted(from_transformers(class_name, **sizes | settings), lambda model, image: model(image)[0])

    sizes = {"exported": image_size(1, 96, 96), "target": image_size(3, 160, 160)}
    return TorchArchitecture(builder_for=builder_for, layout=IMAGE, built_in=("height", "width"), **sizes)


def segmenter(name: str, *, dynamo: bool = False) -> Architecture:
    builder = from_torchvision(name, weights_backbone=None)
    return any_image(adapted(builder, lambda model, image: model(image)["out"]), dynamo=dynamo)


def detector(builder: Builder) -> Architecture:
    """torchvision unrolls its loop over images when it is traced, so only the resolution can change."""
    return TorchArchitecture(
        builder_for=lambda _: adapted(builder, lambda model, image: tuple(model([image[0]])[0].values())),
        layout=IMAGE,
        exported=image_size(1, 96, 128),
        target=image_size(1, 200, 160),
    )


def pyramid_detector(kind: type[nn.Module], *, one_stage: bool, **settings: Any) -> Architecture:
    def build() -> nn.Module:
        levels = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)} if one_stage else {}
        backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, **levels)
        return kind(backbone, num_classes=3, min_size=128, max_size=224, **settings)

    return detector(build)


def text_encoder(class_name: str, *, dynamo: bool = False, **settings: Any) -> Architecture:
    builder = from_transformers(class_name, **TEXT | settings)
    return TorchArchitecture(
        builder_for=lambda _: adapted(builder, lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0]),
        layout=TOKENS,
        exported={"batch": 1, "sequence": 12},
        target={"batch": 3, "sequence": 29},
        dynamo=dynamo,
    )


def decode_with_cache(model: nn.Module, ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> tuple:
    from transformers import DynamicCache

    cache = DynamicCache()
    for layer in range(LAYERS):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
    return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def cached_decoder(class_name: str, cache_heads: int, *, dynamo: bool = False, **settings: Any) -> Architecture:
    builder = from_transformers(class_name, **TEXT | settings)
    names = [f"past.{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    cache: Layout = dict.fromkeys(names, ("batch", cache_heads, "past", HEAD_WIDTH))
    return TorchArchitecture(
        builder_for=lambda _: adapted(builder, decode_with_cache),
        layout={"input_ids": ("batch", "sequence"), "attention_mask": ("batch", "total")} | cache,
        exported={"batch": 1, "sequence": 5, "past": 6, "total": 11},
        target={"batch": 3, "sequence": 7, "past": 13, "total": 20},
        dynamo=dynamo,
    )


def whisper() -> Architecture:
    """The encoder takes a fixed number of frames, so the batch and the decoded length change."""
    halves = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 96}
    builder = from_transformers(
        "WhisperForConditionalGeneration",
        **{f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
        vocab_size=200,
        d_model=HEADS * HEAD_WIDTH,
        max_source_positions=50,
    )

    def transcribe(model: nn.Module, features: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(features, decoder_input_ids=ids, decoder_attention_mask=mask, use_cache=False).logits

    return TorchArchitecture(
        builder_for=lambda _: adapted(builder, transcribe),
        layout={"features": ("batch", 80, 100)} | TOKENS,
        exported={"batch": 1, "sequence": 6},
        target={"batch": 3, "sequence": 11},
        dynamo=True,
    )


def speech(class_name: str, **settings: Any) -> Architecture:
    builder = from_transformers(class_name, **TEXT, intermediate_size=96, **settings)
    return TorchArchitecture(
        builder_for=lambda _: adapted(builder, logits_of),
        layout={"input": ("batch", "samples")},
        exported={"batch": 1, "samples": 4000},
        target={"batch": 3, "samples": 9000},
    )


def keras_image(model: str) -> Architecture:
    layout: Layout = {"input": ("batch", "height", "width", 3)}
    return KerasArchitecture(model=model, layout=layout, exported=image_size(1, 96, 96), target=image_size(3, 160, 224))


def keras_sequence(model: str) -> Architecture:
    return KerasArchitecture(
        model=model,
        layout={"input": ("batch", "frames", 13)},
        exported={"batch": 1, "frames": 18},
        target={"batch": 3, "frames": 31},
    )


SEGFORMER = from_transformers("SegformerForSemanticSegmentation", depths=[1, 1, 1, 1], num_labels=5)
TWO_STAGES = {"depths": (2, 2), "num_heads": (2, 4), "embed_dim": 32}
TWO_STAGE_DETECTOR = {"box_score_thresh": 0.0, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 5}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96}

ARCHITECTURES: dict[str, Architecture] = {
    # timm, any resolution
    "regnetx": any_image(from_timm("regnetx_002")),
    "resnest": any_image(from_timm("resnest14d")),
    "sknet": any_image(from_timm("skresnet18")),
    "dla": any_image(from_timm("dla46_c")),
    "ghostnet": any_image(from_timm("ghostnet_050")),
    "tf_mixnet": any_image(from_timm("tf_mixnet_s")),
    "nfnet": any_image(from_timm("test_nfnet")),
    "resnetblur": any_image(from_timm("resnetblur18")),
    "eca_resnext": any_image(from_timm("eca_resnext26ts")),
    "convnext_v2": any_image(from_timm("convnextv2_atto", depths=(1, 1, 1, 1)), dynamo=True),
    "lcnet": any_image(from_timm("lcnet_035"), dynamo=True),
    "poolformer": any_image(from_timm("poolformerv2_s12")),
    "pvt_v2": any_image(from_timm("pvt_v2_b0", depths=(1, 1, 1, 1))),
    "mobilevit": any_image(from_timm("mobilevit_xxs")),
    "edgenext": any_image(from_timm("edgenext_xx_small")),
    "xcit": any_image(from_timm("xcit_nano_12_p16_224", depth=2)),
    "focalnet": any_image(from_timm("focalnet_tiny_srf")),
    # timm, built for one resolution
    "deit_distilled": sized_image("deit_tiny_distilled_patch16_224", (96, 160), depth=2),
    "deit3": sized_image("deit3_small_patch16_224", (96, 160), depth=2, dynamo=True),
    "cait": sized_image("cait_xxs24_224", (96, 160), depth=2),
    "beit": sized_image("beit_base_patch16_224", (96, 160), depth=2, embed_dim=96),
    "pit": sized_image("pit_ti_224", (96, 160), depth=[1, 1, 1]),
    "swin_v2": sized_image("swinv2_tiny_window8_256", (128, 192), **TWO_STAGES),
    "swin": sized_image("swin_tiny_patch4_window7_224", (112, 168), dynamo=True, **TWO_STAGES),
    # torchvision
    "shufflenet_v2": any_image(from_torchvision("shufflenet_v2_x0_5")),
    "squeezenet": any_image(from_torchvision("squeezenet1_1"), dynamo=True),
    "googlenet": any_image(from_torchvision("googlenet", aux_logits=False, init_weights=False)),
    "fcn": segmenter("fcn_resnet50"),
    "lraspp": segmenter("lraspp_mobilenet_v3_large", dynamo=True),
    "deeplabv3_mobilenet": segmenter("deeplabv3_mobilenet_v3_large"),
    "ssdlite": detector(from_torchvision("ssdlite320_mobilenet_v3_large", weights_backbone=None, num_classes=3)),
    "retinanet": pyramid_detector(detection.RetinaNet, one_stage=True, score_thresh=0.0),
    "fcos": pyramid_detector(detection.FCOS, one_stage=True, score_thresh=0.0),
    "faster_rcnn": pyramid_detector(detection.FasterRCNN, one_stage=False, **TWO_STAGE_DETECTOR),
    "mask_rcnn": pyramid_detector(detection.MaskRCNN, one_stage=False, **TWO_STAGE_DETECTOR),
    # transformers
    "segformer": any_image(adapted(SEGFORMER, logits_of)),
    "roberta": text_encoder("RobertaForMaskedLM", intermediate_size=96),
    "distilbert": text_encoder("DistilBertForMaskedLM", hidden_dim=96),
    "t5_encoder": text_encoder("T5EncoderModel", d_kv=HEAD_WIDTH, d_ff=96),
    "wav2vec2": speech("Wav2Vec2ForCTC", conv_dim=(32,) * 7),
    "whisper": whisper(),
    "qwen2_cache": cached_decoder("Qwen2ForCausalLM", 2, dynamo=True, **GROUPED),
    "gemma_cache": cached_decoder("GemmaForCausalLM", 2, head_dim=HEAD_WIDTH, **GROUPED),
    "gpt_neox_cache": cached_decoder("GPTNeoXForCausalLM", HEADS, intermediate_size=96),
    "opt_cache": cached_decoder("OPTForCausalLM", HEADS, ffn_dim=96, word_embed_proj_dim=32),
    # Further families of timm
    "rdnet": any_image(from_timm("rdnet_tiny")),
    "starnet": any_image(from_timm("starnet_s050"), dynamo=True),
    "nextvit": any_image(from_timm("nextvit_small", depths=(1, 2, 5, 1))),
    "repghost": any_image(from_timm("repghostnet_050")),
    "shvit": any_image(from_timm("shvit_s1")),
    "fasternet": any_image(from_timm("fasternet_t0"), dynamo=True),
    "mobileone": any_image(from_timm("mobileone_s0")),
    "hardcorenas": any_image(from_timm("hardcorenas_a")),
    "selecsls": any_image(from_timm("selecsls42b")),
    "swiftformer": any_image(from_timm("swiftformer_xs")),
    "sequencer": any_image(from_timm("sequencer2d_s", layers=(1, 1, 1, 1)), side=112),
    "lambda_resnet": any_image(from_timm("lambda_resnet26t")),
    "halonet": sized_image("halonet26t", (256, 512), dynamo=True),
    "botnet": sized_image("botnet26t_256", (128, 192)),
    "gcvit": sized_image("gcvit_xxtiny", (224, 448)),
    "coat": sized_image("coat_lite_tiny", (96, 160)),
    "crossvit": sized_image("crossvit_tiny_240", (240, 480)),
    "tnt": sized_image("tnt_s_patch16_224", (96, 160), depth=2),
    "visformer": sized_image("visformer_tiny", (96, 160)),
    "volo": sized_image("volo_d1_224", (96, 160), dynamo=True),
    "nest": sized_image("nest_tiny", (128, 192)),
    "mvit_v2": sized_image("mvitv2_tiny", (96, 160)),
    "swin_v2_cr": sized_image("swinv2_cr_tiny_224", (112, 168), window_size=7, **TWO_STAGES),
    "pnasnet": any_image(from_timm("pnasnet5large")),
    "efficientvit_mit": any_image(from_timm("efficientvit_b0")),
    "efficientvit_msra": sized_image("efficientvit_m0", (448, 896)),
    "efficientformer": sized_image("efficientformerv2_s0", (224, 448)),
    "convit": sized_image("convit_tiny", (96, 160), depth=2, local_up_to_layer=1),
    # Further families of transformers
    "ernie": text_encoder("ErnieForMaskedLM", intermediate_size=96),
    "roformer": text_encoder("RoFormerForMaskedLM", intermediate_size=96),
    "megatron_bert": text_encoder("MegatronBertForSequenceClassification", intermediate_size=96, dynamo=True),
    "rembert": text_encoder("RemBertForTokenClassification", intermediate_size=96),
    "squeezebert": text_encoder("SqueezeBertModel", embedding_size=64, intermediate_size=96),
    "mobilebert": text_encoder("MobileBertModel", intermediate_size=96, intra_bottleneck_size=32, embedding_size=32),
    "nystromformer": text_encoder("NystromformerModel", intermediate_size=96),
    "xlm": text_encoder("XLMModel"),
    "lilt": text_encoder("LiltModel", hidden_size=96, intermediate_size=96),
    "gptj": text_encoder("GPTJForCausalLM", rotary_dim=8, use_cache=False, dynamo=True),
    "codegen": text_encoder("CodeGenForCausalLM", rotary_dim=8, use_cache=False, dynamo=True),
    "helium": text_encoder("HeliumForCausalLM", head_dim=HEAD_WIDTH, use_cache=False, dynamo=True, **GROUPED),
    "persimmon": text_encoder("PersimmonForCausalLM", intermediate_size=96, use_cache=False, dynamo=True),
    "cvt": any_image(adapted(from_transformers("CvtForImageClassification"), logits_of)),
    "textnet": any_image(adapted(from_transformers("TextNetForImageClassification"), logits_of)),
    "glpn": any_image(adapted(from_transformers("GLPNForDepthEstimation"), lambda model, image: model(image)[0])),
    "sew": speech("SEWForCTC", conv_dim=(32,) * 13),
    "unispeech": speech("UniSpeechForSequenceClassification", conv_dim=(32,) * 7),
    "ibert": text_encoder("IBertModel", intermediate_size=96),
    "yoso": text_encoder("YosoModel", intermediate_size=96),
    "luke": text_encoder("LukeModel", intermediate_size=96, entity_vocab_size=50),
    "markuplm": text_encoder("MarkupLMModel", intermediate_size=96),
    "splinter": text_encoder("SplinterModel", intermediate_size=96),
    "camembert": text_encoder("CamembertForMaskedLM", intermediate_size=96),
    "data2vec_text": text_encoder("Data2VecTextModel", intermediate_size=96, dynamo=True),
    "xglm": text_encoder("XGLMForCausalLM", ffn_dim=96, use_cache=False, dynamo=True),
    "nemotron": text_encoder("NemotronForCausalLM", use_cache=False, dynamo=True, **GROUPED),
    "biogpt": text_encoder("BioGptForCausalLM", intermediate_size=96, use_cache=False, dynamo=True),
    "stablelm": text_encoder("StableLmForCausalLM", use_cache=False, dynamo=True, **GROUPED),
    "gpt_bigcode": text_encoder("GPTBigCodeForCausalLM", use_cache=False, dynamo=True),
    "ijepa": sized_transformer("IJepaModel"),
    "dinov2": sized_transformer("Dinov2Model", patch_size=16),
    "data2vec_vision": sized_transformer("Data2VecVisionModel", use_relative_position_bias=True),
    "deberta": text_encoder(
        "DebertaV2Model", intermediate_size=96, relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=8
    ),
    # Keras
    "keras_mobilenet": keras_image("mobilenet"),
    "keras_mobilenet_v3": keras_image("mobilenet_v3"),
    "keras_efficientnet_v2": keras_image("efficientnet_v2"),
    "keras_unet": keras_image("unet"),
    "keras_bilstm": keras_sequence("bilstm"),
    "keras_transformer": keras_sequence("transformer"),
}
