"""A job is what a request becomes in the queue and the batch."""
