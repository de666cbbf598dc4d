"""SmolVLM2: Idefics3 under another name, with settings for video."""

from support import configs
from support.templates import TEMPLATES
from support.tokenizer import make_tokenizer

TEMPLATE = TEMPLATES["idefics3"]


def tokenizer():
    return make_tokenizer("idefics3")


def files(tokenizer, tied=False):
    made = configs.idefics3(tokenizer, tied)
    made["config"]["architectures"] = ["SmolVLMForConditionalGeneration"]
    made["config"]["vision_config"]["model_type"] = "smolvlm_vision"
    sampling = {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 32}}
    made["preprocessor_config"] |= {"image_processor_type": "SmolVLMImageProcessor", "video_sampling": sampling}
    return made
