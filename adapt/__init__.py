"""CLIP fine-tuning, ProDe distillation, and the classifiers that they make."""
