"""The GGUF format of llama.cpp and Ollama."""
