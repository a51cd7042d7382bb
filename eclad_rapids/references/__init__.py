"""The frozen networks that say what is in an image, and the words that they choose from."""
