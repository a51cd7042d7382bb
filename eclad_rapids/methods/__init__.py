"""One folder for each method of finding concepts, their base, `extract` and `explain`."""
