"""What all methods of finding concepts share."""
