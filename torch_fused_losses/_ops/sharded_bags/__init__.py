"""A collection of embedding bags whose tables are spread over ranks that each bring a batch of their own."""
