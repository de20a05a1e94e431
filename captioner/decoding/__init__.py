"""Caption search and reranking, implemented once for all generators."""
