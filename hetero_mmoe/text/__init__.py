"""Text to vectors, with a pretrained sentence encoder."""
