"""These are the names of the files that the product writes."""

from pathlib import Path

WEIGHTS_FILE, CONFIG_FILE = "adapters.safetensors", "adapter_config.json"
TERMS_FILE = "terms.safetensors"  # the parameters of users' loss terms, if there are any
HEAD_FILE = "reward_head.safetensors"  # a reward model's head
TRAINED_ON_FILE = "trained_on.json"
ADAPTER_FILES = (WEIGHTS_FILE, CONFIG_FILE, TERMS_FILE, HEAD_FILE, TRAINED_ON_FILE)

RECORD_FILE, METRICS_FILE = "run.json", "metrics.jsonl"
REPORT_FILE, PREDICTIONS_FILE = "report.html", "predictions.jsonl"
BEST_FOLDER, CHECKPOINTS_FOLDER = "best", "checkpoints"
RESULT_FILES = (*ADAPTER_FILES, METRICS_FILE, REPORT_FILE, PREDICTIONS_FILE)

EVALUATION_FILE = "evaluate-predictions.jsonl"  # beside the adapter; PREDICTIONS_FILE belongs to the run's report
COMPARISON_FILE = "evaluate-against.jsonl"
SUSPECTS_PAGE, SUSPECTS_TABLE = "suspects.html", "suspects.csv"

EXPORT_FILE = "mlx_vlmtrain.json"  # records how an exported model is to be prompted
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
GGUF_FILE, GGUF_VISION_FILE = "model.gguf", "mmproj.gguf"


def journal_of(output: Path) -> Path:
    """Returns where `predict` keeps the answers that it continues from."""
    return output.with_name(f".{output.name}.journal")
