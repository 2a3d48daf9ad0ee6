"""What several stages need: encoders, image input, label refinement, settings, storage."""
