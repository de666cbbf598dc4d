"""A fused model for llama.cpp and Ollama: the decoder in one GGUF file, and the vision side in another."""
