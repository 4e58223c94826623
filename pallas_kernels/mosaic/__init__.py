"""The Hopper kernel. Start reading at `launch`."""
