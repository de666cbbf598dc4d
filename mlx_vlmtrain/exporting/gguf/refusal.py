from ...errors import InputError
from ...models.pretrained.pretrained import Pretrained


def no_gguf(pretrained: Pretrained, cause: str) -> InputError:
    return InputError(f"{pretrained.name} cannot be exported as GGUF: {cause}. Use --format hf or --format mlx.")
