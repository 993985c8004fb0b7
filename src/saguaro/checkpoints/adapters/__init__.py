"""Readers of LoRA adapters, as peft and llama.cpp store them."""
