"""Several engines behind one endpoint, on Ray Serve."""
