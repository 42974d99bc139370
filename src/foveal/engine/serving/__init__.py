"""Many requests on one model: they take turns, and share a bounded memory."""
