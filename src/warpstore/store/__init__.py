"""The durable key-value store: a skip list of places, an array of rows, and a log of batches."""
