"""Models in the Hugging Face cache, which Foveal shares with other programs."""
