"""LoRA adapters as PEFT saves them: finding, reading, and fitting them to a model."""
