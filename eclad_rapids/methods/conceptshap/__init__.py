"""ConceptSHAP (Yeh et al., 2020): learn directions, and give each its share of the accuracy."""
