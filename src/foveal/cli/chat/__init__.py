"""`foveal chat` and `foveal chats`."""
