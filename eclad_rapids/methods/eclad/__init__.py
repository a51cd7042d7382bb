"""ECLAD (Posada-Moreno, Surya and Trimpe): cluster the pixels' descriptors, then score them."""
