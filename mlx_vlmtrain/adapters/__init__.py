"""This package chooses what is trained, adds LoRA and DoRA layers, and reads and writes adapters' files."""
