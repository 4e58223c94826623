"""Parameters on their way between files, users and devices."""
