"""What is kept on disk: atomic files, checksums, outputs, and a run's folder in any format version."""
