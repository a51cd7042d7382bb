"""Loading networks, choosing their layers, and tapping them."""
