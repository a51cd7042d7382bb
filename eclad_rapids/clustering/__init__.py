"""K-means: seeding, fitting a sample, and the updates of passes over every pixel."""
