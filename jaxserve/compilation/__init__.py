"""What one start leaves on disk to make the next one quick."""
