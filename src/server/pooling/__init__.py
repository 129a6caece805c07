"""The routes of embedding models and rerankers."""
