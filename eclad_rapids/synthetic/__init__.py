"""The ECLAD paper's synthetic datasets, with exact masks."""
