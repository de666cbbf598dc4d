"""This module runs transformers' video processors, in a process of their own since they need torchvision."""

import pickle
import subprocess
import sys
import types
from functools import cache
from pathlib import Path

TORCHVISION = Path(sys.prefix) / "video-oracle"


def process_videos(jobs):
    """Returns the prompt's inputs and the chosen frames for each (folder, messages, frames, fps, options)."""
    assert TORCHVISION.is_dir(), "scripts/setup.sh dev installs the torchvision that this needs"
    done = subprocess.run([sys.executable, "-P", __file__], input=pickle.dumps(jobs), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return pickle.loads(done.stdout)


@cache
def _processor(folder):
    import transformers as hf

    kind = hf.AutoConfig.from_pretrained(folder).model_type
    parts = {
        "tokenizer": hf.AutoTokenizer,
        "image_processor": hf.AutoImageProcessor,
        "video_processor": hf.AutoVideoProcessor,
    }
    if kind == "gemma4":  # the tiny one has no settings for audio
        parts = {name: maker.from_pretrained(folder) for name, maker in parts.items()}
        template = parts["tokenizer"].chat_template
        return hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(), **parts, chat_template=template)
    return (hf.SmolVLMProcessor if kind == "smolvlm" else hf.AutoProcessor).from_pretrained(folder)


def _inputs(folder, messages, frames, fps, options):
    from transformers.video_utils import VideoMetadata

    processor = _processor(folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
    metadata = VideoMetadata(len(frames), fps, duration=len(frames) / fps)
    options = {"do_sample_frames": True, "video_metadata": [metadata], "return_metadata": True, **options}
    inputs = processor(
        text=[text], videos=[frames], videos_kwargs=options, add_special_tokens=False, return_tensors="pt"
    )
    inputs.pop("video_metadata", None)
    (metadata,) = processor.video_processor([frames], **options)["video_metadata"]  # the whole may not return it
    return dict(inputs), [int(index) for index in metadata.frames_indices]


if __name__ == "__main__":
    sys.path.append(str(TORCHVISION))
    # Its compiled operators are for another build of torch, and resizing uses none of them.
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    pickle.dump([_inputs(*job) for job in pickle.load(sys.stdin.buffer)], output)
