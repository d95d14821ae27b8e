"""The HTTP service: its routes, and the users' events and states that it keeps."""
