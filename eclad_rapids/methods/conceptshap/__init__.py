"""ConceptSHAP (Yeh et al., 2020): learn directions that keep the accuracy, and share it out."""
