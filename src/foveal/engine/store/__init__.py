"""The prefix store: what a model has read, kept on disk for any later prompt that begins alike."""
