"""Listing, decoding and preparing images, with their labels and masks.

Other code gets a `Source` from `factory.py`, and never opens an image's file itself.
"""
