"""`jaxserve run-batch`: a file of requests in OpenAI's batch format, and one of results."""
