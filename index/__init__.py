"""Pool readers, caption embedding and the faiss index."""
