"""Auxiliary images in the target's style (PDB, Algorithm 1)."""
