"""ACE (Ghorbani et al., 2019): cluster each class's superpixels, then score them with TCAV."""
